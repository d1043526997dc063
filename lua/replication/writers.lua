-- Stores each writer's last batch: its sequence number, its reply and its new grants.
--
-- A writer has one batch in flight. If the reply is lost, this hash says whether the batch ran,
-- and holds everything that is needed to revert its grants.
local keys = require("runtime/keys")
local defer_command = require("runtime/row_cache").defer_command
local ID_LENGTH = require("runtime/constants").ID_LENGTH
local call, format = redis.call, string.format

-- The hash must outlast any outage, so it is kept for 800 days unless its writer is retired.
local TTL_S = "69120000"
local BATCHES_PER_TTL_REFRESH = 1000
-- A retired writer is listed for this long, which no batch in transit and no replay outlasts.
local RETIRED_TTL_S = 7 * 86400

local writers = {}

local function build_key(writer_id)
  return format("%s%d", keys.WRITER_PREFIX, writer_id)
end
writers.build_key = build_key

-- Returns the sequence number of the writer's last batch, and whether the writer is fenced.
function writers.get_sequence_number(writer_id)
  local number, is_fenced = unpack(call("HMGET", build_key(writer_id), "number", "fenced"))
  if not number and not is_fenced then
    return 0, call("ZSCORE", keys.RETIRED_WRITERS, format("%d", writer_id))
  end
  return tonumber(number) or 0, is_fenced
end

function writers.has_run_batch(writer_id, sequence_number)
  return writers.get_sequence_number(writer_id) >= sequence_number
    or call("ZSCORE", keys.RETIRED_WRITERS, format("%d:%d", writer_id, sequence_number))
end

-- Returns the encoded results and changes of the writer's last batch.
function writers.get_last_reply(writer_id)
  return unpack(call("HMGET", build_key(writer_id), "reply", "written"))
end

function writers.save_batch(context, reply, changes)
  local key, number = build_key(context.writer_id), context.sender.sequence_number
  local new_grants = context.new_grants and cmsgpack.pack(context.now_us, context.first_sequence,
    table.concat(context.ids), context.new_grants)
  call("HSET", key, "number", format("%d", number), "claims", "",
    "grants", new_grants or "", "reply", reply, "written", changes)
  if number % BATCHES_PER_TTL_REFRESH == 1 then
    call("EXPIRE", key, TTL_S)
  end
end

-- Deletes the writer's hash. The list of retired writers keeps a late batch from creating it again.
-- If `is_kept`, the hash expires with that list's entry instead.
function writers.retire_writer(rows, writer_id, now_us, is_kept)
  local number, now_s = writers.get_sequence_number(writer_id), math.floor(now_us / 1e6)
  local retired, score = keys.RETIRED_WRITERS, format("%d", now_s)
  if call("ZSCORE", retired, format("%d", writer_id)) then
    -- A heartbeat retires a writer again after its fence, which may have kept the hash.
    return
  elseif is_kept then
    defer_command(rows, "HDEL", build_key(writer_id), "reply", "written")
    defer_command(rows, "EXPIRE", build_key(writer_id), format("%d", RETIRED_TTL_S))
  else
    defer_command(rows, "DEL", build_key(writer_id))
  end
  defer_command(rows, "ZREMRANGEBYSCORE", retired, "-inf", format("%d", now_s - RETIRED_TTL_S))
  defer_command(rows, "ZADD", retired, score, format("%d", writer_id))
  defer_command(rows, "ZADD", retired, score, format("%d:%d", writer_id, number))
  defer_command(rows, "EXPIRE", retired, format("%d", RETIRED_TTL_S))
end

-- Returns the writer's last batch, read once per context. Only a version-1 batch has an `input`.
-- replication/pins.lua defines `pins` and `pinned_writers`.
function writers.get_last_batch(context, writer_id)
  context.last_batches = context.last_batches or {}
  if not context.last_batches[writer_id] then
    local key = build_key(writer_id)
    local number, new_grants, input, pins, pinned_writers, is_unanswered = unpack(
      call("HMGET", key, "number", "grants", "input", "claims", "pinned_writers", "unanswered"))
    local encoded = input or new_grants ~= "" and new_grants
    context.last_batches[writer_id] = {
      key = key, writer_id = writer_id, number = tonumber(number) or 0, new_grants = new_grants,
      input = input, pins = pins or "", pinned_writers = pinned_writers or "",
      is_unanswered = is_unanswered,
      decided_at_us = encoded and select(2, cmsgpack.unpack_limit(encoded, 1)),
    }
  end
  return context.last_batches[writer_id]
end

-- Returns the new grants of a batch. `context.new_grants` has eight items for each run of them.
function writers.list_new_grants(last_batch)
  local granted_at_us, sequence, ids, runs = cmsgpack.unpack(last_batch.new_grants)
  local new_grants = {}
  for start = 1, #runs, 8 do
    local first_index, count, provider, consumer, units, cost_micros, price_version, ttl_ms =
      unpack(runs, start, start + 7)
    for index = first_index, first_index + count - 1 do
      new_grants[#new_grants + 1] = {
        id = string.sub(ids, (index - 1) * ID_LENGTH + 1, index * ID_LENGTH), ttl_ms = ttl_ms,
        granted_at_us = granted_at_us, provider = provider, consumer = consumer, units = units,
        cost_micros = cost_micros, price_version = price_version, sequence = sequence + #new_grants,
      }
    end
  end
  return new_grants
end

-- Fences the writer, so that a batch still in transit has no effect. Returns its last batch if that
-- followed `acknowledged_sequence`.
function writers.fence_writer(context, writer_id, acknowledged_sequence)
  local batch = writers.get_last_batch(context, writer_id)
  local _, is_fenced = writers.get_sequence_number(writer_id)
  if not is_fenced then
    defer_command(context.rows, "HSET", batch.key, "fenced", "1")
    defer_command(context.rows, "EXPIRE", batch.key, TTL_S)
  end
  if batch.number > acknowledged_sequence then
    batch.is_unanswered = true
    defer_command(context.rows, "HSET", batch.key, "unanswered", "1")
    return batch
  end
end

return writers
