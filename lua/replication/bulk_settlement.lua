-- Settles the calls of a group that confirm their estimates, or raise them by the same amount, with
-- one posting for all of them.
--
-- Most records are of that kind. Any other is left to replication/permit_settlement.lua, which also
-- settles the call before each run, and so makes the checks that hold for the whole group.
local circuit_breaker = require("rules/circuit_breaker")
local constants = require("runtime/constants")
local deployments = require("replication/deployments")
local grants = require("rules/grants")
local ledger = require("rules/ledger")
local permits = require("rules/permits")
local pool_members = require("rules/pool_members")
local pricing = require("rules/pricing")
local settle_call = require("rules/settlement")
local UNATTRIBUTED = require("rules/limits/reported_usage").UNATTRIBUTED
local find_open_value, settle_if_open = grants.find_open_value, permits.settle_if_open

local MINUTE_US = 60e6

-- Returns whether a correction is booked in the same way for every call of the group.
local function ignores_time_of_call(context, account, permit)
  -- All calls of a group are in the same minute.
  local start_us = permit.granted_at_us - permit.granted_at_us % MINUTE_US
  if ledger.may_have_former_pool(context, account.provider, start_us)
    and next(pool_members.find_former_pools(context, account.provider, start_us)) then
    return false
  end
  for _, limit in ipairs(account.limits) do
    if limit.measure ~= "calls"
      and (not limit.snapshot.day_count or limit.row[UNATTRIBUTED] > 0) then
      return false
    end
  end
  return not (account.job or context.postings or context.is_disconnected)
end

-- Returns how many more calls, up to `count`, would each have the final `cost_micros`.
local function count_equal_calls(context, account, record, permit, cost_micros, count)
  if record.outcome ~= constants.Outcome.BILLED or record.cost_micros or record.lost_writer_id
    or permit.settlement_index or account.holds_slots or account.is_extra or context.log_range
    or circuit_breaker.is_affected_by(context, account.provider, record)
    or deployments.is_imported(context, permit.deployment_id) then
    return 0
  end
  local units, extra_micros = record.units - permit.units, cost_micros - permit.cost_micros
  count = math.min(count, ledger.count_unconfirmed(account, permit.cost_micros))
  if units == 0 then
    return extra_micros == 0 and count or 0
  elseif units < 0 or not account.price and extra_micros ~= 0
    or permit.price_version ~= pricing.get_version(account.price)
    or not ignores_time_of_call(context, account, permit)
    or ledger.would_overflow(account, count * units, count * extra_micros) then
    return 0
  end
  local increase = { units = units, cost_micros = extra_micros }
  return pricing.count_at_same_price(context, account.price, increase, count)
end

-- The call at `index` of `record` must have been applied, at `cost_micros`. Settles the calls that
-- follow it while they have the same result, and returns their number. Overwrites `permit`.
return function(context, account, record, permit, index, cost_micros)
  local store, last_index = context.idempotency,
    index + count_equal_calls(context, account, record, permit, cost_micros, record.count - index)
  -- An earlier permit has expired, or its settlement must be revocable.
  local min_time_us = math.max(context.now_us - constants.PERMIT_TTL_S * 1e6,
    context.sender and context.rows.epoch or 0)
  -- The record of a grant without a request id may need an idempotency record.
  local needs_value = permit.is_anonymous and not record.is_sent_once
  local times_us, id_indexes, writer_ids, sequences =
    record.times_us, record.id_indexes, record.writer_ids, record.sequences
  local count, earliest_us = 0, math.huge
  for next_index = index + 1, last_index do
    local time_us, id_index = times_us[next_index], id_indexes[next_index]
    permit.granted_at_us, permit.id_index = time_us, id_index
    permit.writer_id, permit.sequence = writer_ids[next_index], sequences[next_index]
    local value = find_open_value(store, permit)
    if time_us < min_time_us or not value and (needs_value or store.values[id_index])
      or not settle_if_open(context, permit) then
      break
    elseif value then
      grants.append_outcome(store, id_index, value, permit.cost_micros,
        record.fingerprints[next_index] % grants.FINGERPRINT_RANGE, cost_micros)
    end
    count, earliest_us = count + 1, time_us < earliest_us and time_us or earliest_us
  end
  if count > 0 then
    settle_call(account, {
      call_count = count, outcome = record.outcome, units = count * record.units, estimate = permit,
      occurred_at_us = earliest_us, is_degraded = record.is_degraded,
    }, {
      units = count * permit.units, cost_micros = count * permit.cost_micros,
      price_version = permit.price_version,
    })
  end
  return count
end
