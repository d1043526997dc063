-- Applies an operator's command once, and writes its audit entry in the same step.
--
-- Input:  id_index, fingerprint, audit, and an `action`, which is an `ActionInput`
--         (src/store/protocol/input.rs)
-- Output: admin, CONFLICT, OVERFLOW, NEGATIVE_USAGE, OPENING_EXISTS or REDIS_REQUIRED
local accounts = require("rules/accounts")
local circuit_breaker = require("rules/circuit_breaker")
local constants = require("runtime/constants")
local idempotency = require("runtime/idempotency")
local keys = require("runtime/keys")
local ledger = require("rules/ledger")
local opening_balances = require("rules/opening_balances")
local overrides = require("rules/overrides")
local pricing = require("rules/pricing")
local row_cache = require("runtime/row_cache")
local Column, Rejection = constants.LedgerColumn, constants.Rejection

-- An adjustment has a date but no time, so it affects only windows of whole days and balances.
local function is_adjustable(limit)
  return limit.kind.is_cumulative and not limit.snapshot.window_us
end

-- Negative usage would create capacity that does not exist. Only a balance may be topped up.
local function would_be_negative(context, account, call)
  for _, limit in ipairs(account.limits) do
    local amount, ends_at_us = call[limit.measure], limit.snapshot.ends_at_us or 0
    if amount < 0 and is_adjustable(limit) and ends_at_us > context.now_us
      and limit.kind.get_usage(limit).used + amount < 0 then
      return true
    end
  end
  local price = account.price
  return call.units < 0 and price and pricing.get_billed_units(context, price) + call.units < 0
end

local function post_adjustment(account, call)
  for _, limit in ipairs(account.limits) do
    if is_adjustable(limit) then
      limit.kind.add_amount(limit, call[limit.measure], call)
    end
  end
  pricing.add_billed_units(account.context, account.price, 1, call.units)
  ledger.post_entry(account, call, call.units)
  ledger.add_subtotals(account,
    Column.ADJUSTED_UNITS, call.units, Column.ADJUSTED_COST, call.cost_micros)
end

-- Returns the adjustment's cost, or nil and a rejection.
local function apply_adjustment(context, adjustment)
  local provider, units = context.providers[adjustment.provider_index], adjustment.units
  local account = accounts.open_caller(context, provider, adjustment)
  local cost_micros = adjustment.cost_micros or pricing.quote_cost(context, account.price, units)
  local calls = adjustment.calls * constants.ONE_UNIT
  local call = { count = 1, calls = calls, units = units, cost_micros = cost_micros }
  local earlier_balance = opening_balances.find_conflict(account, adjustment)
  if earlier_balance then
    return nil, { [Rejection.OPENING_EXISTS] = earlier_balance }
  elseif ledger.would_overflow(account, units, cost_micros) then
    return nil, Rejection.OVERFLOW
  elseif would_be_negative(context, account, call) then
    return nil, Rejection.NEGATIVE_USAGE
  end
  post_adjustment(account, call)
  opening_balances.add_adjustment(account, adjustment, cost_micros)
  return cost_micros
end

-- Returns the cost of repricing the imported calls, and the number of rows merged.
local function import_totals(context, totals)
  local account = accounts.open_caller(context, context.providers[totals.provider_index], totals)
  local cost_micros, row_count =
    require("replication/imported_totals")(context, account.price, totals)
  local call = { count = 1, calls = 0, units = 0, cost_micros = cost_micros }
  if cost_micros ~= 0 then
    post_adjustment(account, call)
  end
  -- A shorter window may have all of the calls or none, so it is charged and never credited.
  call.occurred_at_us = totals.occurred_at_us
  for _, limit in ipairs(cost_micros > 0 and account.limits or {}) do
    if limit.measure == "cost_micros" and not is_adjustable(limit) then
      limit.kind.add_amount(limit, cost_micros, call, account)
    end
  end
  return cost_micros, row_count
end

-- The row's version is the end of the purged period, so a merge keeps the wider of two copies.
local function add_purge(context, purge)
  local row = row_cache.get_row(context.rows, keys.PURGES, purge.field, 0, 1)
  row_cache.add_to_columns(row, math.max(purge.until_us - row[1], 0))
end

return function(context, command)
  local store, audit, override = context.idempotency, command.audit, command.action.override
  local fingerprint, earlier_cost_micros = idempotency.find_record(store, command.id_index)
  if context.is_disconnected then
    return { rejected = Rejection.REDIS_REQUIRED }
  elseif fingerprint then
    return fingerprint == command.fingerprint and { admin = { cost_micros = earlier_cost_micros } }
      or { rejected = Rejection.CONFLICT }
  end
  local cost_micros, rejection, row_count = 0, nil, nil
  if override then
    overrides.set_override(context, override.field, override.until_us, override.extra)
    if override.resumed_provider_index then
      circuit_breaker.reset_provider(context, context.providers[override.resumed_provider_index])
    end
    for _, index in ipairs(override.resumed_sku_indexes) do
      circuit_breaker.reset_provider(context, context.scopes[index])
    end
  elseif command.action.release then
    require("replication/membership").release_member(context, command.action.release.replica_id)
  elseif command.action.purge then
    add_purge(context, command.action.purge)
  elseif command.action.adjustment then
    cost_micros, rejection = apply_adjustment(context, command.action.adjustment)
  elseif command.action.totals then
    cost_micros, row_count = import_totals(context, command.action.totals)
  end
  local result = { admin = { cost_micros = cost_micros, merged_row_count = row_count } }
  if rejection then
    return { rejected = rejection }
  elseif row_count and cost_micros == 0 then
    return result
  end
  local encoded_row = string.format("[1,%d,", cost_micros) .. audit.entry_json .. "]"
  row_cache.put_encoded_row(context.rows, audit.key, audit.field, audit.expires_at_s, encoded_row)
  local expires_at_us = context.now_us + constants.COMMAND_ID_TTL_MS * 1000
  local record = idempotency.create_record(store, expires_at_us, cost_micros)
  idempotency.save_record(store, command.id_index, command.fingerprint, record)
  return result
end
