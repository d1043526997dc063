-- The context of a batch: its decoded input, and all state that lasts until its reply.
local keys = require("runtime/keys")
local policy_cache = require("runtime/policy_cache")
local row_cache = require("runtime/row_cache")

local batch_context = {}

-- Decodes the input that src/store/protocol/encoder/ builds. input.rs documents the header.
function batch_context.decode_input(input)
  local offset, batch_id, now_us, policy_digest, counters_digest, max_ttl_ms, history_days,
    writer_id, sender, outage, log_range, logs_calls, ids, operations, provider_directory,
    scope_directory = cmsgpack.unpack_limit(input, 15)
  policy_cache.expire_snapshots(now_us)
  local providers, scopes_offset = policy_cache.read_snapshots(input, offset, provider_directory)
  return {
    batch_id = batch_id, now_us = now_us,
    policy_digest = policy_digest, counters_digest = counters_digest,
    max_ttl_ms = max_ttl_ms, history_days = history_days, writer_id = writer_id, sender = sender,
    outage = outage, is_disconnected = outage ~= nil, log_range = log_range,
    operations = operations,
    -- Operations refer by index to the distinct ids, the snapshots of providers, and the snapshots
    -- of consumers and pools.
    ids = ids, providers = providers,
    scopes = policy_cache.read_snapshots(input, scopes_offset, scope_directory),
    -- `results[i]` is the result of the next `result_counts[i]` requests.
    results = {}, result_counts = {}, result_total = 0,
    -- A mirror's changes are posted again by their replay.
    postings = logs_calls and not outage and {},
    -- The state that the rules have loaded, by snapshot.
    accounts = {}, limits = {}, prices = {}, breaker_rows = {},
    -- By limit kind, a function that restricts each newly opened limit.
    restrictions = {},
    -- No override or operator's pause lasts beyond this time. Only Redis tracks it.
    overrides_until_us = math.huge,
    -- How many calls each grant subtracts from a provider-reported limit.
    upstream_weight = 1,
    -- A denial with this reason has no known end, so its retry time is only a polling interval.
    polling_reason = nil,
    -- Functions of the context that run after the last operation, and defer their writes.
    finalizers = {},
    -- These are set before the first operation runs.
    idempotency = nil, policy_version = nil, change_sequence = nil, deployment_id = nil,
    rows = nil, encoded_queue_directory = nil,
    -- The sequence number of the batch's first new permit, and what a fence needs of each.
    first_sequence = nil, new_grants = nil,
  }
end

-- Sets `context.policy_version` from the stored digest and version, and raises the version if this
-- batch has other counters. A counter with another version may have missed calls, so it is rebuilt.
function batch_context.set_policy_version(context, stored_digest, stored_version)
  local version = tonumber(stored_version) or 0
  if stored_digest ~= context.counters_digest then
    version = math.max(version + 1, math.floor(context.now_us / 1e6))
    row_cache.defer_command(context.rows, "HSET", keys.META,
      "policy", context.counters_digest, "stamp", string.format("%d", version))
  end
  context.policy_version = version
end

-- Makes the next batch rebuild its counters from the totals.
function batch_context.invalidate_counters(context)
  row_cache.defer_command(context.rows, "HSET", keys.META, "policy", "")
end

-- Adds the result of the next `count` requests. Consecutive equal results are encoded once.
function batch_context.add_result(context, result, count)
  local results, counts = context.results, context.result_counts
  local length = #results
  context.result_total = context.result_total + count
  if result == results[length] then
    counts[length] = counts[length] + count
  else
    results[length + 1], counts[length + 1] = result, count
  end
end

return batch_context
