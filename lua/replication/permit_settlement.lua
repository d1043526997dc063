-- Settles a permit at most once, in whichever order its grant and its records reach the store.
--
-- `record` is as in operations/record.lua, and `permit` as in replication/late_grants.lua.
-- Returns a status of operations/record.lua, and the call's cost.
local constants = require("runtime/constants")
local deployments = require("replication/deployments")
local grants = require("rules/grants")
local late_grants = require("replication/late_grants")
local ledger = require("rules/ledger")
local permits = require("rules/permits")
local pins = require("replication/pins")
local repeated_permits = require("replication/repeated_permits")
local row_cache = require("runtime/row_cache")
local settle_call = require("rules/settlement")
local multiply_divide = require("runtime/integer_math").multiply_divide
local Note, Outcome, Result = permits.Note, constants.Outcome, constants.RecordStatus

-- No price list has this version, so a refund is a fraction of what was paid.
local OWN_PRICE_VERSION = -1
-- Days begin on a quarter of an hour in every time zone.
local QUARTER_HOUR_US = 900e6

-- Returns the idempotency record of the permit's grant, if the store still has it.
local function find_own_grant(context, permit)
  local grant = grants.find_grant(context.idempotency, permit.id_index)
  return grant and grant.sequence == permit.sequence and grant.writer_id == permit.writer_id
    and grant or nil
end

-- Returns the result of a record of a settled permit.
local function repeat_settlement(context, record, permit)
  local grant, outcome = find_own_grant(context, permit), record.outcome
  if grant and grant.record_fingerprint == record.short_fingerprint then
    return Result.DUPLICATE, grant.final_cost_micros
  end
  local is_refunded = permits.is_refunded(context, permit)
  if grant and grant.record_fingerprint or is_refunded ~= (outcome == Outcome.NOT_SENT) then
    return Result.CONFLICT
  elseif outcome == Outcome.NOT_SENT or outcome == Outcome.UNBILLED or permit.units == 0 then
    return Result.DUPLICATE, record.cost_micros or 0
  end
  local cost_micros = multiply_divide(permit.cost_micros, record.units, permit.units)
  return Result.DUPLICATE, record.cost_micros or math.min(cost_micros, constants.MAX_TOTAL)
end

-- Settles a permit that the store has charged, as its claims or its `note` say.
local function settle_charge(context, account, record, permit, note, is_unverified)
  local store, outcome = context.idempotency, record.outcome
  local value = grants.find_open_value(store, permit)
  local grant = not value and find_own_grant(context, permit)
  if grant and grant.record_fingerprint == record.short_fingerprint
    and outcome == Outcome.UNKNOWN then
    return Result.DUPLICATE, grant.final_cost_micros
  end
  local charge = note and {
    units = note[Note.UNITS], cost_micros = note[Note.COST],
    price_version = note[Note.HAS_OWN_COST] == 1 and OWN_PRICE_VERSION or permit.price_version,
  } or permit
  local refunded_units = charge.units - (outcome == Outcome.NOT_SENT and 0 or record.units)
  is_unverified = is_unverified or deployments.is_imported(context, record.estimate.deployment_id)
    or not ledger.has_unconfirmed_call(account, charge.cost_micros, refunded_units)
  local cost_micros
  -- A logged grant's record is in the same log, which is replayed only once.
  if context.sender and permit.granted_at_us < context.rows.epoch and not note
    and not (context.log_range and permit.is_degraded) then
    cost_micros = require("replication/revocations").settle_revocably(context, permit,
      settle_call, account, record, charge, is_unverified)
  else
    cost_micros = settle_call(account, record, charge, is_unverified)
  end
  if not cost_micros then
    return Result.OVERFLOW
  elseif outcome ~= Outcome.UNKNOWN then
    permits.mark_settled(context, permit, outcome == Outcome.NOT_SENT)
  elseif record.units ~= charge.units or cost_micros ~= charge.cost_micros then
    local has_own_cost = record.cost_micros or charge.price_version == OWN_PRICE_VERSION
    row_cache.set_columns(permits.save_note(context, permit, record.units, cost_micros), 0,
      Note.HAS_OWN_COST, has_own_cost and 1 or 0)
  end
  if not (value or grant) and permit.is_anonymous and not record.is_sent_once
    and permit.ttl_ms <= context.max_ttl_ms
    and permit.granted_at_us + permit.ttl_ms * 1000 > context.now_us then
    -- The grant had no request id, but a retry of its record must get the same result.
    grant = permit
    grants.save_grant(store, permit.id_index, grant)
  end
  -- A mirror can learn that a permit is settled, and would take `unknown` for its outcome.
  if (value or grant) and not (context.is_disconnected and outcome == Outcome.UNKNOWN) then
    grants.append_outcome(store, permit.id_index, value or grants.encode_open_value(grant),
      permit.cost_micros, record.short_fingerprint, cost_micros)
  end
  return is_unverified and Result.UNVERIFIED or Result.APPLIED, cost_micros
end

-- Applies the record of `permit` to the charge of `twin`, which must be in the same day.
local function correct_twin(context, account, record, permit, twin)
  local is_degraded = record.is_degraded
  -- A limit accepts a refund only for a time at which it was charged.
  record.occurred_at_us = twin.granted_at_us
  record.is_degraded = twin.writer_id >= constants.MIN_OUTAGE_WRITER_ID
  local status, cost_micros =
    settle_charge(context, account, record, twin, permits.find_note(context, twin))
  record.occurred_at_us, record.is_degraded = permit.granted_at_us, is_degraded
  return status, cost_micros
end

-- The twin bears the charge of this permit, so it is the twin that gets corrected.
local function settle_twin(context, account, record, permit, note)
  local twin = {
    granted_at_us = note[Note.TWIN_TIME], writer_id = note[Note.TWIN_WRITER],
    sequence = note[Note.TWIN_SEQUENCE], id_index = permit.id_index, units = permit.units,
    cost_micros = note[Note.COST], price_version = permit.price_version,
  }
  local is_distant = math.floor(twin.granted_at_us / QUARTER_HOUR_US)
    ~= math.floor(permit.granted_at_us / QUARTER_HOUR_US)
  if record.outcome == Outcome.NOT_SENT then
    permits.mark_settled(context, permit, true)
    if twin.sequence > 0 then
      permits.add_repetition(context, twin, permits.Repetition.TWIN_COUNT, -1)
    end
    -- The caller may have used the twin instead, unless a fence has shown that no caller has it.
    if twin.sequence > 0 and not permits.is_settled(context, twin)
      and pins.unpin_twin(context, twin, permit) and not is_distant then
      correct_twin(context, account, record, permit, twin)
    end
    return Result.APPLIED, 0
  elseif twin.sequence == 0 then
    return settle_charge(context, account, record, permit, note, true)
  elseif permits.is_refunded(context, twin) then
    late_grants.charge_permit(context, account, permit, true)
    return settle_charge(context, account, record, permit, permits.find_note(context, permit))
  elseif permits.is_settled(context, twin) then
    return repeat_settlement(context, record, twin)
  elseif is_distant then
    -- The twin may belong to another day, so its charge can be neither corrected nor refunded.
    if record.outcome ~= Outcome.UNKNOWN then
      permits.mark_settled(context, twin)
    end
    return settle_charge(context, account, record, permit, note, true)
  end
  return correct_twin(context, account, record, permit, twin)
end

return function(context, account, record, permit)
  local is_expired = context.now_us > permit.granted_at_us + constants.PERMIT_TTL_S * 1e6
  if is_expired and not context.log_range then
    return Result.TOO_LATE, permit.cost_micros
  end
  local is_settled, may_have_note = permits.is_settled(context, permit)
  if context.is_disconnected and record.outcome == Outcome.NOT_SENT then
    permit.repetition_count = permits.get_repetition_row(context, permit)[permits.Repetition.COUNT]
  end
  if is_settled then
    local status, cost_micros
    if not (permit.is_anonymous or record.is_undelivered)
      and permits.is_refunded(context, permit) then
      status, cost_micros = repeated_permits.settle_refunded(context, account, record, permit)
    end
    if status then
      return status, cost_micros
    end
    return repeat_settlement(context, record, permit)
  elseif context.is_disconnected and context.outage.log_full then
    return Result.LOG_FULL
  elseif context.log_range and repeated_permits.is_refund_outdated(context, record, permit) then
    return Result.DUPLICATE, 0
  end
  local note = may_have_note and permits.find_note(context, permit)
  if not note and permit.sequence > permits.get_last_sequence(context, permit) then
    if record.outcome == Outcome.NOT_SENT then
      -- Nothing is charged yet, and a twin must not be pinned, because a fence may revert it.
      permits.mark_settled(context, permit, true)
      return Result.APPLIED, 0
    end
    late_grants.charge_permit(context, account, permit, true)
    note = permits.find_note(context, permit)
  end
  if note and note[Note.TWIN_TIME] ~= 0 then
    return settle_twin(context, account, record, permit, note)
  end
  -- The bitmap of an expired permit may be gone, unless the permit was granted in an outage.
  local is_unverified = is_expired and not (permit.is_degraded or record.is_undelivered)
  return settle_charge(context, account, record, permit, note, is_unverified)
end
