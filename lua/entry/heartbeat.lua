-- Entry script: returns the function that detects data loss and updates the membership for a
-- replica's heartbeat.
--
-- Input:  an encoded `HeartbeatRequest` (src/store/protocol/heartbeat.rs)
-- Output: { OK, encoded HeartbeatResponse }, or { REFUSED, message } with nothing written
local call_in_chunks = require("runtime/commands").call_in_chunks
local change_feed = require("replication/change_feed")
local constants = require("runtime/constants")
local epochs = require("replication/epochs")
local keys = require("runtime/keys")
local membership = require("replication/membership")
local row_cache = require("runtime/row_cache")
local call, format, Status = redis.call, string.format, constants.Status

-- The stored epoch has this prefix during a restoration, so that no batch matches it.
local RESTORING_PREFIX = "restoring:"
local TEXT_FIELDS = { "format", "currency", "server", "epoch", "row_epoch", "continued" }
local NUMBER_FIELDS = {
  "sequence", "origin", "loss", "loss_seq", "recall", "members_seq", "restarted", "pruned",
  "waiting", "resumed",
}
local FIELDS = { unpack(TEXT_FIELDS) }
for _, name in ipairs(NUMBER_FIELDS) do
  FIELDS[#FIELDS + 1] = name
end

-- `meta.stored` has the values that Redis has, so that an idle fleet's heartbeat writes none.
local function load_meta()
  local meta, stored = {}, call("HMGET", keys.META, unpack(FIELDS))
  for index, name in ipairs(FIELDS) do
    stored[index] = index > #TEXT_FIELDS and tonumber(stored[index]) or stored[index]
    meta[name] = stored[index] or nil
  end
  meta.stored, meta.sequence = stored, meta.sequence or 0
  if meta.epoch then
    local epoch, prefix_count = string.gsub(meta.epoch, "^" .. RESTORING_PREFIX, "")
    meta.epoch, meta.is_restoring = epoch, prefix_count > 0
  end
  return meta
end

local function save_meta(meta)
  local fields, absent_fields = {}, {}
  for index, name in ipairs(FIELDS) do
    local value = meta[name] or false
    value = name == "epoch" and meta.is_restoring and RESTORING_PREFIX .. value or value
    if value ~= meta.stored[index] then
      meta.stored[index] = value
      if value then
        fields[#fields + 1], fields[#fields + 2] =
          name, index > #TEXT_FIELDS and format("%d", value) or value
      else
        absent_fields[#absent_fields + 1] = name
      end
    end
  end
  call_in_chunks("HSET", keys.META, fields)
  call_in_chunks("HDEL", keys.META, absent_fields)
end

-- Returns why this replica must not use the namespace, if it must not.
local function check_namespace(meta, request)
  if meta.format and meta.format ~= "1" and meta.format ~= constants.FORMAT_VERSION then
    return "this namespace has format " .. meta.format .. "; upgrade Quotakeeper"
  end
  local own_count = request.member and call("HGET", keys.MEMBERS, request.member.id) and 1 or 0
  if meta.currency and meta.currency ~= request.currency
    and (call("ZCARD", keys.LEDGER_FEED) > 1 or call("HLEN", keys.MEMBERS) > own_count) then
    return format("this namespace counts in %s, and `currency` is %s; correct it, or give this "
      .. "deployment its own `redis.namespace`", meta.currency, request.currency)
  end
end

-- The request may have been in transit for up to a quarter of the heartbeat timeout.
local function is_time_expected(request, now_us)
  for _, expected_us in ipairs(request.expected_times_us) do
    local jump_us = now_us - expected_us
    if jump_us >= -constants.MAX_CLOCK_JUMP_US
      and jump_us <= constants.MAX_CLOCK_JUMP_US + request.heartbeat_timeout_ms * 1000 / 4 then
      return true
    end
  end
  return #request.expected_times_us == 0
end

local function add_memory_info(response)
  -- An ACL may forbid INFO, and managed services forbid CONFIG.
  local info = redis.pcall("INFO", "memory")
  if type(info) == "string" then
    response.max_memory = tonumber(string.match(info, "\nmaxmemory:(%d+)"))
    response.used_memory = tonumber(string.match(info, "\nused_memory:(%d+)"))
    response.eviction_policy = string.match(info, "\nmaxmemory_policy:([%w-]+)")
  end
end

return function(input)
  local request = cmsgpack.unpack(input)
  local seconds, microseconds = unpack(call("TIME"))
  local now_us = seconds * 1e6 + microseconds
  if not is_time_expected(request, now_us) then
    return { Status.OK, cmsgpack.pack({ now_us = now_us, has_clock_jumped = true }) }
  end
  local now_ms, meta, rows = math.floor(now_us / 1000), load_meta(), row_cache.create_cache()
  local refusal = check_namespace(meta, request)
    or meta.format == "1" and require("migration/namespace")(request, now_ms)
  if refusal then
    return { Status.REFUSED, refusal }
  elseif meta.format == "1" then
    meta = load_meta()
    epochs.continue_epoch(meta, request, now_us)
  elseif not (meta.epoch and meta.origin) then
    epochs.create_namespace(meta, request, now_us)
  end
  local run_id = require("replication/server_identity").get_run_id()
  if run_id and meta.server and run_id ~= meta.server then
    epochs.continue_epoch(meta, request, now_us)
    meta.restarted = now_ms
  end
  meta.format, meta.currency, meta.server = constants.FORMAT_VERSION, request.currency, run_id

  epochs.resume_wait(meta, request, now_ms)

  -- An index that is lost during a restoration must start another one, after that has ended.
  local lacked_indexes = not meta.is_restoring and change_feed.initialize_indexes()
  -- If Redis's clock has gone back, keys that were removed from the indexes may be valid again.
  local has_pruned_early = (meta.pruned or 0) * 1e6 > now_us + constants.MAX_CLOCK_JUMP_US
  meta.pruned = math.max(has_pruned_early and 0 or meta.pruned or 0,
    change_feed.prune_expired_keys(request.now_us))
  meta.loss = meta.loss and math.min(meta.loss, now_ms)
  meta.restarted = meta.restarted and math.min(meta.restarted, now_ms)
  local scan_cursor, missing_key =
    change_feed.find_missing_key(request.scan_cursor, request.now_us, request.has_no_eviction)
  local is_current = request.epoch == meta.epoch and not meta.is_restoring
  missing_key = is_current and (missing_key or request.missing_key)
  local is_new_loss = (missing_key or has_pruned_early or lacked_indexes and meta.sequence > 0
    or epochs.is_behind_sender(meta, request, rows))
    and epochs.begin_restoration(meta, request, now_us)
  if is_new_loss then
    save_meta(meta)
  end
  if missing_key then
    -- If no mirror has the key either, it must not start another restoration.
    local expires_at_s = change_feed.get_expiry(missing_key)
    if expires_at_s * 1e6 <= now_us then
      meta.pruned = math.max(meta.pruned, expires_at_s)
    end
    change_feed.remove_keys({ missing_key })
  end
  for _, key in ipairs(request.finished_log_keys) do
    call("DEL", key)
  end
  change_feed.remove_keys(request.finished_log_keys)

  local response, has_changed = membership.update_members({
    request = request, rows = rows, now_ms = now_ms, sequence = meta.sequence, epoch = meta.epoch,
    last_loss_ms = meta.loss, restoring_epoch = meta.is_restoring and meta.epoch,
    restarted_at_ms = meta.restarted, resumed_at_ms = meta.resumed, is_new_loss = is_new_loss,
    has_same_origin = request.origin == meta.origin,
  })
  row_cache.flush_rows(rows, now_us)
  meta.sequence, meta.is_restoring = meta.sequence + (has_changed and 1 or 0), response.restoring
  meta.loss_seq = meta.is_restoring and meta.loss_seq or nil
  meta.restarted = response.awaits_members and meta.restarted or nil
  epochs.record_wait(meta, request, now_ms)
  meta.members_seq = tonumber(call("HGET", keys.META, "members_seq"))
  save_meta(meta)

  response.now_us, response.change_sequence, response.epoch = now_us, meta.sequence, meta.epoch
  response.origin, response.recall_sequence = meta.origin, meta.recall
  response.continues_mirror = epochs.find_last_sequence(meta, request.epoch) ~= nil
  response.scan_cursor, response.last_loss_ms = scan_cursor, meta.loss
  response.id_count = call("HLEN", keys.IDS)
  response.has_due_ids = response.id_count > 0
    and call("ZCOUNT", keys.ID_EXPIRY_BUCKETS, "-inf", format("%d", request.now_us / 1000)) > 0
  if request.include_memory_info then
    add_memory_info(response)
  end
  return { Status.OK, cmsgpack.pack(response) }
end
