-- Settles a group of calls that have the same estimate and outcome, each at most once.
--
-- Input:  a `RecordInput` (src/store/protocol/input.rs): the shared fields, and parallel columns
-- Output: for each call recorded, CONFLICT, UNKNOWN_PERMIT, OVERFLOW or LOG_FULL
--
-- A call without a permit has an idempotency record, which holds its cost.
local accounts = require("rules/accounts")
local limit_sets = require("rules/limit_sets")
local circuit_breaker = require("rules/circuit_breaker")
local constants = require("runtime/constants")
local deployments = require("replication/deployments")
local grants = require("rules/grants")
local idempotency = require("runtime/idempotency")
local ledger = require("rules/ledger")
local permits = require("rules/permits")
local settle_call = require("rules/settlement")
local settle_following = require("replication/bulk_settlement")
local settle_permit = require("replication/permit_settlement")
local writers = require("replication/writers")
local add_result = require("runtime/batch_context").add_result
local Class, Rejection, Result =
  constants.ResponseClass, constants.Rejection, constants.RecordStatus

local REJECTIONS = {
  [Result.CONFLICT] = { rejected = Rejection.CONFLICT },
  [Result.OVERFLOW] = { rejected = Rejection.OVERFLOW },
  [Result.LOG_FULL] = { rejected = Rejection.LOG_FULL },
}

-- Books a call without a permit. Returns its status, its cost and its new idempotency record.
local function book_call(context, account, record, call)
  local store = context.idempotency
  local fingerprint, cost_micros = idempotency.find_record(store, call.id_index)
  -- A logged record has a sequence number.
  local is_replayed = call.sequence > 0 and not permits.commit_record(context, call)
  if fingerprint then
    return fingerprint == record.fingerprint and Result.DUPLICATE or Result.CONFLICT, cost_micros
  elseif is_replayed then
    return Result.DUPLICATE, 0
  elseif record.follows_permit and not context.has_settled_permit then
    -- This is a SKU that the permit lacks, so it is booked only together with that permit.
    return Result.DUPLICATE, 0
  elseif context.is_disconnected and context.outage.log_full then
    return Result.LOG_FULL
  end
  cost_micros = settle_call(account, record)
  if not cost_micros or call.id_index == 0 then
    return cost_micros and Result.APPLIED or Result.OVERFLOW, cost_micros
  end
  local ttl_ms = math.min(constants.RECORD_ID_TTL_MS, context.max_ttl_ms)
  local id_record = idempotency.create_record(store, context.now_us + ttl_ms * 1000, cost_micros)
  idempotency.save_record(store, call.id_index, record.fingerprint, id_record)
  return Result.APPLIED, cost_micros, id_record
end

local function decide_record(context, account, record, call)
  -- The batch that first carried this record may have run.
  if record.lost_writer_id and context.sender
    and writers.has_run_batch(record.lost_writer_id, record.lost_sequence_number) then
    return Result.DUPLICATE, 0
  elseif record.is_undelivered and context.retained_ids
    and context.retained_ids[record.permit_id] then
    -- A retry has received the grant after all.
    return Result.DUPLICATE, 0
  elseif not record.estimate then
    return book_call(context, account, record, call)
  elseif call.settlement_index then
    return require("migration/permits").settle_permit(context, account, record, call)
  end
  return settle_permit(context, account, record, call)
end

-- Applies the remaining quotas that the provider reported for the calls from `first` to `last`.
local function apply_remaining_quotas(context, account, record, first, last)
  local quotas = record.remaining_quotas
  local last_indexes, amounts = quotas.last_indexes, quotas.amounts
  for call_index = first, last do
    for index = (last_indexes[call_index - 1] or 0) + 1, last_indexes[call_index] do
      local scope = context.scopes[quotas.sku_indexes[index]] or account.provider
      local snapshot = scope.limits[quotas.limit_indexes[index]]
      local limit = snapshot and limit_sets.open_limit(context, snapshot)
      local reset_at_us = quotas.reset_times_us[index]
      if limit and limit.kind.accepts_remaining and not context.log_range then
        -- An override raises the configured limit, but not the provider's own.
        limit.kind.apply_remaining(limit, amounts[index] + (limit.override_extra or 0),
          record.times_us[call_index])
      elseif not limit and reset_at_us > context.now_us then
        circuit_breaker.add_upstream_limit(context, scope, reset_at_us, amounts[index])
      end
    end
  end
end

-- Only calls that the circuit breaker ignores may have a `count` above 1.
local function apply_feedback(context, account, record, count)
  if record.is_undelivered and account.sku then
    circuit_breaker.revert_grant(context, account.sku)
  end
  if account.is_extra then
    return
  elseif record.is_undelivered then
    circuit_breaker.revert_grant(context, account.provider, account.sku and record.units == 0)
    return
  elseif record.counts_match then
    ledger.count_matches(account, count, record.response_class == Class.HEALTHY)
  end
  circuit_breaker.apply_response(context, account.provider, record)
  local class = record.response_class
  if account.job and (class == Class.THROTTLED or class == Class.EXHAUSTED) then
    require("rules/jobs").count_throttled_call(account, record.occurred_at_us)
  end
end

-- `record` and `call` are reused for each call, with that call's values copied in from the columns.
return function(context, record)
  local provider, call = context.providers[record.provider_index], record.estimate or {}
  -- A mirror may not know of every merged deployment, so a disconnected replica accepts every
  -- permit, and so must the replay of its log. A replay of a client's log has no writer id.
  local accepts_all = context.is_disconnected or context.log_range and context.writer_id > 0
  if record.estimate and not (accepts_all or deployments.is_known(context, call.deployment_id)) then
    context.has_settled_permit, context.has_unknown_permit = false, true
    return add_result(context, { rejected = Rejection.UNKNOWN_PERMIT }, record.count)
  end
  local account = accounts.open_caller(context, provider, record)
  call.provider = account.label or provider.name
  record.is_degraded = call.is_degraded
    or not record.estimate and (context.is_disconnected or context.log_range ~= nil)
  local index, result, last_status, last_cost_micros = 1, nil, nil, nil
  while index <= record.count do
    local fingerprint, id_index = record.fingerprints[index], record.id_indexes[index]
    call.granted_at_us, call.id_index = record.times_us[index], id_index
    call.writer_id, call.sequence = record.writer_ids[index], record.sequences[index]
    record.fingerprint = fingerprint
    record.short_fingerprint = fingerprint % grants.FINGERPRINT_RANGE
    record.occurred_at_us, record.writer_id = call.granted_at_us, call.writer_id
    record.permit_id = record.estimate and context.ids[id_index]
    record.jitter_seed = fingerprint + call.sequence * 337

    local status, cost_micros, id_record = decide_record(context, account, record, call)
    local count, is_new = 1, status == Result.APPLIED or status == Result.UNVERIFIED
    if status == Result.APPLIED and record.estimate and index < record.count then
      count = 1 + settle_following(context, account, record, call, index, cost_micros)
    end
    if is_new then
      apply_feedback(context, account, record, count)
      if record.remaining_quotas then
        apply_remaining_quotas(context, account, record, index, index + count - 1)
      end
    end
    if not account.is_extra then
      context.has_settled_permit = is_new
    end
    -- Calls that only confirm their estimates leave the totals unchanged, so they share a result.
    if status ~= last_status or cost_micros ~= last_cost_micros or cost_micros ~= call.cost_micros
      or record.units ~= call.units or record.outcome ~= constants.Outcome.BILLED then
      last_status, last_cost_micros = status, cost_micros
      result = REJECTIONS[status] or { recorded = {
        status = status, cost_micros = cost_micros, idempotency_record = id_record,
        repetition_count = call.repetition_count,
        day_totals = ledger.get_day_totals(context, provider),
      } }
    end
    add_result(context, result, count)
    index = index + count
  end
end
