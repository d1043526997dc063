-- Charges a grant that the store did not decide: a logged one, or one that Redis has lost.
--
-- The store learns of it from a log or from its usage record, whichever arrives first. A `permit`
-- is a grant as in rules/grants.lua, with `id_index`, `is_anonymous`, `is_degraded` and `lease_us`.
local accounts = require("rules/accounts")
local grants = require("rules/grants")
local permits = require("rules/permits")
local pins = require("replication/pins")
local pricing = require("rules/pricing")
local row_cache = require("runtime/row_cache")
local ONE_UNIT, Note = require("runtime/constants").ONE_UNIT, permits.Note

local late_grants = {}

-- Returns the grant that another replica made for the same request, if any, and pins it.
function late_grants.find_twin(context, permit)
  local other = grants.find_grant(context.idempotency, permit.id_index)
  if other and other.fingerprint == permit.fingerprint and other.provider == permit.provider
    and (other.writer_id ~= permit.writer_id or other.sequence == 0)
    and permit.granted_at_us + permit.ttl_ms * 1000 > other.granted_at_us
    and other.granted_at_us + other.ttl_ms * 1000 > permit.granted_at_us
    and not (other.sequence > 0 and permits.is_refunded(context, other)) then
    pins.pin_for_twin(context, other, permit)
    return other
  end
end

-- Returns the cost at the fleet's price tier, which a disconnected replica cannot see. A permit
-- from another price list keeps its cost.
function late_grants.compute_cost(context, account, permit)
  local price = account.price
  local quote = price and price.version == permit.price_version
    and pricing.quote_cost(context, price, permit.units)
  return quote and quote < math.huge and quote or permit.cost_micros
end

-- `holds_slot` is false if the permit is already settled.
function late_grants.charge_estimate(context, account, permit, cost_micros, holds_slot)
  accounts.charge_grant(account, {
    count = 1, calls = ONE_UNIT, units = permit.units, cost_micros = cost_micros,
    occurred_at_us = permit.granted_at_us, permit_id = holds_slot and context.ids[permit.id_index],
    lease_us = permit.lease_us or account.provider.lease_us, is_replayed = true,
  }, permit.is_degraded)
end

-- Saves the request id even if it has expired, because another log may hold its twin.
function late_grants.save_id(context, permit)
  local store, ttl_ms = context.idempotency, permit.ttl_ms
  local other = grants.find_grant(store, permit.id_index)
  if not permit.is_anonymous and not (other and other.granted_at_us >= permit.granted_at_us) then
    local age_ms = math.floor((context.now_us - permit.granted_at_us) / 1000)
    permit.ttl_ms = math.min(ttl_ms, math.max(age_ms, 0) + context.max_ttl_ms)
    grants.save_grant(store, permit.id_index, permit)
    permit.ttl_ms = ttl_ms
  end
end

-- Returns true if the permit's caller has failed open, and so has recorded the call without it.
function late_grants.skip_unreceived(context, permit)
  if grants.has_failed_open(context.idempotency, permit) then
    -- A twin without a sequence number cannot be corrected, so a record could only raise totals.
    row_cache.set_columns(permits.save_note(context, permit, 0, 0), 0,
      Note.TWIN_WRITER, permit.writer_id, Note.TWIN_TIME, permit.granted_at_us)
    return true
  end
end

-- Charges the permit unless it has a twin. Returns whether it was charged. With `needs_note`, it
-- gets a note in any case, which tells a later replay that it has been charged.
function late_grants.charge_permit(context, account, permit, needs_note)
  local twin = late_grants.find_twin(context, permit)
  if twin then
    row_cache.set_columns(permits.save_note(context, permit, permit.units, twin.cost_micros), 0,
      Note.TWIN_WRITER, twin.writer_id, Note.TWIN_SEQUENCE, twin.sequence,
      Note.TWIN_TIME, twin.granted_at_us)
    if twin.sequence > 0 and not permits.is_settled(context, twin) then
      permits.add_repetition(context, twin, permits.Repetition.TWIN_COUNT, 1)
    end
    return false
  end
  local cost_micros = late_grants.compute_cost(context, account, permit)
  late_grants.charge_estimate(context, account, permit, cost_micros, true)
  late_grants.save_id(context, permit)
  if needs_note or cost_micros ~= permit.cost_micros then
    permits.save_note(context, permit, permit.units, cost_micros)
  end
  return true
end

return late_grants
