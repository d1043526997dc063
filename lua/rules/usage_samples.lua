-- Keeps recent samples of a counter in the store, so that every replica computes the same rate.
--
-- From FIRST_SAMPLE on, a row alternates a time in seconds and the usage then, oldest first.
-- A counter that has not changed gets no sample, so an idle limit causes no write.
local call_in_chunks = require("runtime/commands").call_in_chunks
local constants = require("runtime/constants")
local keys = require("runtime/keys")
local row_cache = require("runtime/row_cache")
local INTERVAL_S, HORIZON_S = constants.SAMPLE_INTERVAL_S, constants.SAMPLE_HORIZON_S
local format, match = string.format, string.match

-- WINDOW identifies the counter's window, since usage starts from zero in each.
local WINDOW, FIRST_SAMPLE = 2, 3
-- Each replica samples at the interval, so one that closely follows another is ignored.
local MIN_SPACING_S = INTERVAL_S - 5

local usage_samples = {}

local function append_sample(samples, time_s, used)
  local length = #samples
  samples[length + 1], samples[length + 2] = time_s, used
end

-- Returns `samples` with `used` added, or nothing if no sample is due.
local function extend_samples(samples, now_s, used)
  local last_time_s, last_used = samples[#samples - 1], samples[#samples] or 0
  if used == last_used or last_time_s and math.abs(now_s - last_time_s) < MIN_SPACING_S then
    return nil
  end
  local kept = {}
  for index = 1, #samples, 2 do
    -- One sample from before the horizon stays, to show that the counter was sampled then.
    if samples[index] < now_s and (samples[index + 2] or now_s) > now_s - HORIZON_S then
      append_sample(kept, samples[index], samples[index + 1])
    end
  end
  if last_time_s and now_s - last_time_s > 2 * INTERVAL_S then
    -- An earlier change would have been sampled, so this one is from the last interval.
    append_sample(kept, now_s - INTERVAL_S, last_used)
  end
  append_sample(kept, now_s, used)
  return kept
end

local function list_samples(row, window)
  row_cache.pad_row(row, #row + #row % 2)
  return row[WINDOW] == window and { unpack(row, FIRST_SAMPLE) } or {}
end

-- Returns the samples of the counter `field` in the window that starts at `starts_at_us`.
function usage_samples.get_samples(context, field, starts_at_us)
  return list_samples(row_cache.get_row(context.rows, keys.SAMPLES, field, 0, WINDOW),
    math.floor(starts_at_us / 1e6))
end

-- Returns `encoded_row` with a sample of `used`, or nothing if no sample is due.
local function extend_row(encoded_row, window, now_s, used)
  local stored = cjson.decode(encoded_row)
  local samples = extend_samples(list_samples(stored, window), now_s, used)
  return samples and row_cache.encode_row({ stored[1] + 1, window, unpack(samples) })
end

-- Samples the counters `fields`, whose usages are `amounts`, none of which is zero. It bypasses the
-- cache's rows, which would take several times as long.
function usage_samples.save_samples(context, fields, starts_at_us, amounts)
  local window, now_s = math.floor(starts_at_us / 1e6), math.floor(context.now_us / 1e6)
  local first_row_format = format("[1,%d,%d,%%d]", window, now_s)
  -- Most counters have not changed, which the row's text shows without decoding it.
  local last_usage_pattern = format("^%%[%%d+,%d,.*,(%%d+)%%]$", window)
  for index, stored_row in ipairs(call_in_chunks("HMGET", keys.SAMPLES, fields)) do
    local used, row = amounts[index], nil
    if not stored_row then
      row = format(first_row_format, used)
    elseif tonumber(match(stored_row, last_usage_pattern)) ~= used then
      row = extend_row(stored_row, window, now_s, used)
    end
    if row then
      row_cache.put_encoded_row(context.rows, keys.SAMPLES, fields[index], 0, row)
    end
  end
end

return usage_samples
