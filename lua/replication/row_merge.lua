-- Merges two copies of a row. Merging a copy again, or copies in another order, changes nothing.
--
-- Each function takes the stored encoding, which may be false, and the incoming one. It returns the
-- merged encoding.
local constants = require("runtime/constants")
local independent_rows = require("replication/independent_rows")
local keys = require("runtime/keys")
local ledger = require("rules/ledger")
local row_history = require("runtime/row_history")
local steps = require("replication/reservation_steps")
local encode_row = require("runtime/row_cache").encode_row
local NOTE_PREFIX = require("rules/permits").NOTE_PREFIX
local FIRST_CALL_SUFFIX = require("rules/limits/calendar").FIRST_CALL_SUFFIX
local REPORT_SUFFIX = require("rules/limits/reported_usage").SUFFIX

local row_merge = {}

local function parse_version(encoded_row)
  return encoded_row and tonumber(string.match(encoded_row, "%d+")) or -1
end

local function take_later_copy(stored, incoming)
  return parse_version(incoming) > parse_version(stored) and incoming or stored
end

local function take_earlier_time(stored, incoming)
  local later = take_later_copy(stored, incoming)
  local row, other_row = cjson.decode(later), cjson.decode(later == incoming and stored or incoming)
  local other_time_us = other_row[2] or 0
  return other_time_us < (row[2] or 0) and encode_row({ row[1] + 1, other_time_us }) or later
end

local function compute_union(word, other_word)
  local union, bit = 0, 1
  while word ~= other_word do
    union = union + math.max(word % 2, other_word % 2) * bit
    word, other_word, bit = math.floor(word / 2), math.floor(other_word / 2), bit * 2
  end
  return union + word * bit
end

local function merge_bitmaps(stored, incoming)
  local later = take_later_copy(stored, incoming)
  if not stored or stored == incoming then
    return later
  end
  local row, other_row = cjson.decode(later), cjson.decode(later == stored and incoming or stored)
  for column = 2, #other_row do
    row[column] = compute_union(row[column] or 0, other_row[column])
  end
  row[1] = row[1] + (encode_row(row) == later and 0 or 1)
  return encode_row(row)
end

-- Epoch 0 means the first epoch of the store that a row comes from, which is its origin.
local function rename_origin(parts, source_origin, own_origin)
  if source_origin ~= own_origin then
    parts[source_origin], parts[0] = parts[0] or parts[source_origin], parts[own_origin]
    parts[own_origin] = nil
  end
  return parts
end

local function merge_sums(stored, incoming, width, source_origin, own_origin)
  if source_origin == own_origin and (not stored or stored == incoming) then
    return incoming
  end
  local row, other_row = stored and cjson.decode(stored) or {}, cjson.decode(incoming)
  local parts, tail = row_history.split_row(row, width)
  local other_parts, other_tail = row_history.split_row(other_row, width)
  local version, other_version = row[1] or 0, other_row[1]
  row_history.merge_parts(parts, rename_origin(other_parts, source_origin, own_origin))
  local newest_epoch = 0
  for epoch in pairs(parts) do
    newest_epoch = math.max(newest_epoch, epoch)
  end
  row_history.join_row(row, width, parts, newest_epoch, {})
  if stored and row[1] <= version then
    return stored
  elseif row[1] > other_version then
    other_tail = steps.merge_tails(tail, other_tail)
    if width == constants.COUNTER_WIDTH then
      -- The sum of two policy versions means nothing, so the counter must be rebuilt.
      for _, amounts in pairs(parts) do
        amounts[ledger.COUNTER_POLICY_VERSION] = 0
      end
    end
  end
  row_history.join_row(row, width, parts, newest_epoch, other_tail)
  return encode_row(row)
end

local function merge_job_activity(stored, incoming)
  if not stored then
    return incoming
  end
  local later = take_later_copy(stored, incoming)
  local row = require("rules/jobs").merge_activity(cjson.decode(later),
    cjson.decode(later == stored and incoming or stored))
  row[1] = row[1] + (encode_row(row) == later and 0 or 1)
  return encode_row(row)
end

local function starts_with(text, prefix)
  return string.sub(text, 1, #prefix) == prefix
end

local function ends_with(text, suffix)
  return string.sub(text, -#suffix) == suffix
end

local function is_counter_key(key)
  return starts_with(key, keys.WINDOW_PREFIX) or key == keys.BALANCES
end

-- Returns how many columns of a row are sums, or nothing if none is.
function row_merge.find_width(key, field)
  if starts_with(key, keys.LEDGER_PREFIX) or starts_with(key, keys.SKUS_PREFIX) then
    return constants.LEDGER_WIDTH
  elseif starts_with(key, keys.TOTALS_PREFIX) then
    return constants.TOTALS_WIDTH
  elseif is_counter_key(key)
    and not (ends_with(field, FIRST_CALL_SUFFIX) or ends_with(field, REPORT_SUFFIX)) then
    return constants.COUNTER_WIDTH
  elseif starts_with(key, keys.JOB_PREFIX) and field ~= constants.Job.ACTIVITY_FIELD then
    return field == constants.Job.COST_FIELD and constants.COUNTER_WIDTH or constants.Job.WIDTH
  end
end

-- Returns a function of a field and its two copies, for the rows of the hash `key`.
function row_merge.create_merger(key, source_origin, own_origin)
  return function(field, stored, incoming)
    local width = row_merge.find_width(key, field)
    if width then
      return merge_sums(stored, incoming, width, source_origin, own_origin)
    elseif starts_with(key, keys.JOB_PREFIX) then
      return merge_job_activity(stored, incoming)
    elseif is_counter_key(key) and ends_with(field, FIRST_CALL_SUFFIX) then
      return take_earlier_time(stored, incoming)
    elseif stored and key == keys.ROLLING then
      return independent_rows.merge_rolling(stored, incoming, source_origin == own_origin)
    elseif stored and source_origin ~= own_origin
      and (key == keys.STATE or key == keys.OVERRIDES) then
      return independent_rows.keep_later_time(stored, incoming)
    elseif starts_with(key, keys.PERMITS_PREFIX) and not starts_with(field, NOTE_PREFIX) then
      return merge_bitmaps(stored, incoming)
    end
    return take_later_copy(stored, incoming)
  end
end

return row_merge
