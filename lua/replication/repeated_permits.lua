-- Keeps a permit charged if its request id was repeated on the other side of a partition from its
-- refund. That side has returned the same permit, with which the caller may make another call.
--
-- The store counts each permit's repetitions, and a logged refund carries the count that its
-- replica knew. No clock can order the two, so a refund applies only if it knew of all of them.
local constants = require("runtime/constants")
local grants = require("rules/grants")
local late_grants = require("replication/late_grants")
local ledger = require("rules/ledger")
local permits = require("rules/permits")
local set_columns = require("runtime/row_cache").set_columns
local settle_call = require("rules/settlement")
local Outcome, Repetition, Result = constants.Outcome, permits.Repetition, constants.RecordStatus
local STATE, UNITS, COST = Repetition.STATE, Repetition.UNITS, Repetition.COST

-- The states of a refunded permit. UNITS and COST are what it is charged. After a record that
-- conflicted with the refund they are that record's, with a COST of -1 if it gave none.
local REFUNDED, REOPENED, BOOKED = 0, 1, 2
local REJECTED_STATES = { [Outcome.BILLED] = 3, [Outcome.UNBILLED] = 4 }
local REJECTED_OUTCOMES = { [3] = Outcome.BILLED, [4] = Outcome.UNBILLED }

local repeated_permits = {}

-- Returns whether `record` is a logged refund that must not be applied.
function repeated_permits.is_refund_outdated(context, record, permit)
  if context.log_range and record.outcome == Outcome.NOT_SENT and not record.is_undelivered then
    local row = permits.get_repetition_row(context, permit)
    return row[Repetition.COUNT] > (record.repetition_count or 0) or row[Repetition.TWIN_COUNT] > 0
  end
end

local function reopen_permit(context, account, permit, row)
  local cost_micros = late_grants.compute_cost(context, account, permit)
  late_grants.charge_estimate(context, account, permit, cost_micros, true)
  set_columns(row, 1, STATE, REOPENED, UNITS, permit.units, COST, cost_micros)
end

local function settle_reopened(account, record, permit, row)
  local charge =
    { units = row[UNITS], cost_micros = row[COST], price_version = permit.price_version }
  local is_unverified = not ledger.has_unconfirmed_call(account, charge.cost_micros, charge.units)
  local cost_micros = settle_call(account, record, charge, is_unverified)
  if not cost_micros then
    return Result.OVERFLOW
  end
  local state = record.outcome == Outcome.UNKNOWN and REOPENED
    or record.outcome == Outcome.NOT_SENT and REFUNDED or BOOKED
  set_columns(row, 1, STATE, state, UNITS, record.units, COST, cost_micros)
  return is_unverified and Result.UNVERIFIED or Result.APPLIED, cost_micros
end

-- Returns whether the request has since been charged in another way than by `permit`.
local function is_superseded(context, permit)
  local grant = grants.find_grant(context.idempotency, permit.id_index)
  return grants.has_failed_open(context.idempotency, permit)
    or grant and grant.sequence > 0 and not permits.is_refunded(context, grant)
end

-- Applies a logged repetition of `permit`, at most once.
function repeated_permits.replay_repetition(context, account, permit)
  local writer_id, number = unpack(permit.repetition_position)
  if not permits.commit_record(context,
    { granted_at_us = permit.granted_at_us, writer_id = writer_id, sequence = number }) then
    return
  end
  local row = permits.add_repetition(context, permit, Repetition.COUNT, 1)
  permits.mark_logged(context, permit)
  local rejected_record = REJECTED_OUTCOMES[row[STATE]] and {
    outcome = REJECTED_OUTCOMES[row[STATE]], units = row[UNITS],
    cost_micros = row[COST] >= 0 and row[COST], estimate = permit,
    permit_id = context.ids[permit.id_index], occurred_at_us = permit.granted_at_us,
    is_degraded = permit.is_degraded,
  }
  if rejected_record or row[STATE] == REFUNDED and permits.is_refunded(context, permit)
    and not is_superseded(context, permit) then
    reopen_permit(context, account, permit, row)
  end
  if rejected_record then
    settle_reopened(account, rejected_record, permit, row)
  end
end

-- Returns whether a side that lacked the refund of `permit` may have repeated it.
local function may_be_repeated(context, permit)
  if context.is_disconnected and permit.writer_id ~= context.writer_id
    and (context.allowance.replica_count > 1 or not context.idempotency.values[permit.id_index])
  then
    return true
  end
  return context.log_range or permits.is_logged(context, permit)
end

-- Returns the status and the cost of a `record` of a refunded permit, or nothing if it has no
-- effect.
function repeated_permits.settle_refunded(context, account, record, permit)
  local row = permits.get_repetition_row(context, permit)
  local state, is_sent = row[STATE], record.outcome ~= Outcome.NOT_SENT
  -- The outcome `unknown` may have preceded the refund, so it shows no further call.
  local is_final = is_sent and record.outcome ~= Outcome.UNKNOWN
  if state == BOOKED then
    return is_sent and Result.DUPLICATE or nil, row[COST]
  elseif state == REOPENED or is_final and may_be_repeated(context, permit) then
    if context.is_disconnected and context.outage.log_full then
      return Result.LOG_FULL
    elseif repeated_permits.is_refund_outdated(context, record, permit) then
      return Result.DUPLICATE, 0
    elseif state ~= REOPENED then
      reopen_permit(context, account, permit, row)
    end
    return settle_reopened(account, record, permit, row)
  elseif is_final and context.sender and state == REFUNDED then
    -- A partitioned replica's log may still show a repetition.
    set_columns(row, 1,
      STATE, REJECTED_STATES[record.outcome], UNITS, record.units, COST, record.cost_micros or -1)
  end
end

return repeated_permits
