-- Corrects the estimate that a call was charged to its actual usage.
--
-- Fields of `record`:
--   outcome, units, occurred_at_us, is_degraded, is_undelivered, writer_id
--   cost_micros    the caller's own price, if any
--   permit_id      needed only if the account holds slots
--   call_count     set if `units` and `charge` are the totals of several billed calls
-- `charge` is what the call's permit was charged: { units, cost_micros, price_version }. It is nil
-- without a permit. If `is_unverified`, the store cannot tell whether that charge is still open, so
-- no total is lowered.
-- Returns the final cost, or nothing if a total would overflow.
local accounts = require("rules/accounts")
local constants = require("runtime/constants")
local ledger = require("rules/ledger")
local pricing = require("rules/pricing")
local multiply_divide = require("runtime/integer_math").multiply_divide
local Column, Outcome, max = constants.LedgerColumn, constants.Outcome, math.max

local NO_CHARGE = { units = 0, cost_micros = 0 }
local REFUND_CONSUMER = { name = constants.REFUND_CONSUMER, declared = true }

local function compute_cost_delta(account, record, charge, billed_delta)
  local price = account.price
  if record.cost_micros then
    return record.cost_micros - charge.cost_micros
  elseif billed_delta < 0 and charge.price_version ~= pricing.get_version(price) then
    -- The price list has changed since the grant, so the refund is a fraction of what was paid.
    return -multiply_divide(charge.cost_micros, -billed_delta, charge.units)
  elseif charge.price_version and charge.price_version ~= pricing.get_version(price)
    and charge.units > 0 and not (account.sku or account.provider).price then
    -- The policy no longer has this price, so further units cost what the granted ones did.
    return (multiply_divide(charge.cost_micros, billed_delta, charge.units))
  end
  return pricing.quote_cost(account.context, price, billed_delta)
end

-- A refund at a higher tier exceeds what its call was charged. That excess is no consumer's.
local function open_refunds_account(account)
  local refunds = accounts.open_account(account.context, account.provider, REFUND_CONSUMER)
  return account.sku and require("rules/skus").open_part(refunds, account.sku, 0) or refunds
end

-- Excess refunds may have left the tier at which a call was estimated. Returns by how much they
-- lower its `cost_micros`, toward what its `billed_units` would cost now.
local function compute_rebate(account, cost_micros, billed_units, billed_delta)
  local excess = cost_micros
    + pricing.quote_cost(account.context, account.price, -billed_units, billed_delta)
  return excess > 0 and max(math.min(excess, -ledger.get_cost(open_refunds_account(account))), 0)
    or 0
end

return function(account, record, charge, is_unverified)
  local outcome, count = record.outcome, record.call_count or 1
  local estimated_calls = charge and count or 0
  if charge and outcome == Outcome.BILLED and record.units == charge.units
    and not record.cost_micros then
    if account.holds_slots then
      accounts.release_slots(account, record.permit_id, record.estimate)
    end
    if not is_unverified then
      ledger.confirm_calls(account, count, charge.cost_micros)
    end
    return charge.cost_micros
  end

  charge = charge or NO_CHARGE
  local is_sent = outcome ~= Outcome.NOT_SENT
  local calls, units = is_sent and count or 0, is_sent and record.units or 0
  local is_billed = is_sent and outcome ~= Outcome.UNBILLED
  local calls_delta, units_delta = calls - estimated_calls, units - charge.units
  local billed_delta = (is_billed and units or 0) - charge.units
  local period_delta = compute_cost_delta(account, record, charge, billed_delta)
  if ledger.would_overflow(account, units_delta, period_delta) then
    return nil
  end
  local cost_micros = max(charge.cost_micros + period_delta, 0)
  if billed_delta < 0 and cost_micros > 0 and account.price and account.price.tiers[3]
    and charge.price_version == account.price.version
    and not (record.cost_micros or is_unverified) then
    cost_micros = cost_micros
      - compute_rebate(account, cost_micros, charge.units + billed_delta, billed_delta)
  end
  local cost_delta = cost_micros - charge.cost_micros
  if is_unverified then
    calls_delta, units_delta, billed_delta = 0, max(units_delta, 0), max(billed_delta, 0)
    cost_delta = max(cost_delta, 0)
  elseif period_delta ~= cost_delta then
    accounts.charge_call(open_refunds_account(account), {
      count = 1, calls = 0, units = 0, cost_micros = period_delta - cost_delta,
      occurred_at_us = record.occurred_at_us,
    }, 0)
  end

  accounts.charge_call(account, {
    count = count, calls = calls_delta * constants.ONE_UNIT, units = units_delta,
    cost_micros = cost_delta, occurred_at_us = record.occurred_at_us,
    is_undelivered = record.is_undelivered, writer_id = record.writer_id,
    permit_id = record.permit_id, estimate = record.estimate,
  }, billed_delta)
  if not is_unverified then
    -- A call with an unknown outcome stays unconfirmed, at its corrected cost.
    local unconfirmed_calls = outcome == Outcome.UNKNOWN and 1 or 0
    ledger.add_subtotals(account, Column.UNCONFIRMED_CALLS, unconfirmed_calls - estimated_calls,
      Column.UNCONFIRMED_COST, unconfirmed_calls * cost_micros - charge.cost_micros)
  end
  if record.is_degraded then
    ledger.add_subtotals(account,
      Column.DEGRADED_CALLS, calls_delta, Column.DEGRADED_COST, cost_delta)
  end
  return is_billed and cost_micros or 0
end
