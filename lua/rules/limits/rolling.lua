-- The `rolling` limit: at most `size` in any trailing `window_us`.
--
-- Usage is stored in 50 slices per window, so the work does not grow with traffic. A slice counts
-- until its last call is a full window old, which overestimates by at most one slice.
-- The limit also holds for the estimate that API gateways make from two epoch-aligned windows:
-- current + floor(previous * (window - elapsed) / window).
local constants = require("runtime/constants")
local keys = require("runtime/keys")
local row_cache = require("runtime/row_cache")
local get_row, multiply_divide = row_cache.get_row, require("runtime/integer_math").multiply_divide
local ONE_UNIT, Reason, set_columns = constants.ONE_UNIT, constants.Reason, row_cache.set_columns
local floor, max, min = math.floor, math.max, math.min

local UPDATED_AT, PREVIOUS, CURRENT, UNATTRIBUTED, UNATTRIBUTED_AT = 2, 3, 4, 5, 6
-- From this column on, the row alternates each slice's last call time and amount, oldest first.
local FIRST_SLICE = 7
local SLICES_PER_WINDOW = 50
-- A row in the hash BALANCES has the time of the limit's earliest call.
local FIRST_CALL_SUFFIX, FIRST_CALL_AT = " rolling since", 2

local rolling = {
  FIRST_SLICE = FIRST_SLICE, UPDATED_AT = UPDATED_AT,
  grants_in_bulk = true, accepts_remaining = true,
  holds_slots = false, is_cumulative = false,
}

function rolling.get_slice_length(window_us)
  return math.ceil(window_us / SLICES_PER_WINDOW)
end

-- Moves the usage that was counted while a clock was ahead to `now_us`. The row must be saved, or
-- that usage would never age.
local function clamp_times(row, now_us, window_us)
  if floor(row[UPDATED_AT] / window_us) > floor(now_us / window_us) then
    row[PREVIOUS], row[CURRENT] = 0, row[PREVIOUS] + row[CURRENT]
  end
  for column = FIRST_SLICE, #row, 2 do
    row[column] = min(row[column], now_us)
  end
  set_columns(row, 1, UPDATED_AT, now_us, UNATTRIBUTED_AT, min(row[UNATTRIBUTED_AT], now_us))
end

-- Drops expired usage, once per row and batch, and sets `row.slice_total`.
function rolling.load_state(limit)
  local snapshot, window_us = limit.snapshot, limit.snapshot.window_us
  local row = get_row(limit.context.rows, snapshot.key, snapshot.field, 0, FIRST_SLICE - 1)
  limit.row = row
  if not row_cache.mark_derived(row) then
    return
  elseif row[UPDATED_AT] > limit.context.now_us + constants.MAX_CLOCK_JUMP_US then
    clamp_times(row, limit.context.now_us, window_us)
  end
  local now_us = max(limit.context.now_us, row[UPDATED_AT])
  local elapsed_windows = floor(now_us / window_us) - floor(row[UPDATED_AT] / window_us)
  if elapsed_windows > 0 then
    row[PREVIOUS], row[CURRENT] = elapsed_windows == 1 and row[CURRENT] or 0, 0
  end
  if row[UNATTRIBUTED_AT] + window_us <= now_us then
    row[UNATTRIBUTED], row[UNATTRIBUTED_AT] = 0, 0
  end
  local length, next_column, total = #row, FIRST_SLICE, 0
  for column = FIRST_SLICE, length, 2 do
    local last_call_us, amount = row[column], row[column + 1] or 0
    if amount > 0 and last_call_us + window_us > now_us then
      row[next_column], row[next_column + 1] = last_call_us, amount
      next_column, total = next_column + 2, total + amount
    end
  end
  for column = length, next_column, -1 do
    row[column] = nil
  end
  -- CURRENT can exceed the total only if it was counted in a longer window, before a reload.
  row[UPDATED_AT], row[CURRENT], row.slice_total = now_us, min(row[CURRENT], total), total
end

-- Replaces the usage of `target` with that of `source`. Both limits are loaded.
function rolling.copy_usage(source, target)
  for column = UPDATED_AT, max(#source.row, #target.row) do
    target.row[column] = source.row[column]
  end
  target.row.slice_total = source.row.slice_total
  row_cache.add_to_columns(target.row, 1)
end

local function compute_estimate(limit)
  local row, window_us = limit.row, limit.snapshot.window_us
  local overlap_us = window_us - row[UPDATED_AT] % window_us
  local weighted = multiply_divide(row[PREVIOUS], overlap_us, window_us)
  return row[CURRENT] + weighted - weighted % ONE_UNIT
end

local function compute_used(limit)
  return max(limit.row.slice_total, compute_estimate(limit))
end
rolling.compute_used = compute_used

-- Returns the time at which the estimate falls to `target`.
local function find_estimate_time(limit, target)
  local row, window_us = limit.row, limit.snapshot.window_us
  local ends_at_us = row[UPDATED_AT] - row[UPDATED_AT] % window_us + window_us
  local decaying = row[PREVIOUS]
  if row[CURRENT] > target then
    ends_at_us, decaying = ends_at_us + window_us, row[CURRENT]
  else
    target = target - row[CURRENT]
  end
  -- The weighted part is rounded down to whole units, so it fits once it is below the next unit.
  local next_unit = target - target % ONE_UNIT + ONE_UNIT
  local before_end_us, remainder = multiply_divide(next_unit, window_us, decaying)
  return ends_at_us - min(remainder == 0 and before_end_us - 1 or before_end_us, window_us)
end

function rolling.check_limit(limit, amount, size)
  if amount > size then
    return constants.INFINITY, size > 0 and Reason.TOO_LARGE or Reason.QUOTA
  end
  local row, max_used = limit.row, size - amount
  local fits_at_us = compute_estimate(limit) > max_used and find_estimate_time(limit, max_used)
  local used, column = row.slice_total, FIRST_SLICE
  while used > max_used do
    fits_at_us = max(fits_at_us or 0, row[column] + limit.snapshot.window_us)
    used, column = used - row[column + 1], column + 2
  end
  if fits_at_us then
    return fits_at_us - limit.context.now_us, Reason.THROTTLED
  end
end

-- What is granted when a window is full frees its room exactly one window later.
function rolling.check_backlog(limit, amount, preceding_amount, size)
  local total = amount + preceding_amount
  local window_count = math.ceil(total / size) - 1
  local wait_us = rolling.check_limit(limit, total - window_count * size, size)
  return window_count > 0 and (wait_us or 0) + window_count * limit.snapshot.window_us or wait_us
end

function rolling.count_available(limit, amount, size)
  return floor((size - compute_used(limit)) / amount)
end

local function add_usage(limit, amount, occurred_at_us)
  local row, window_us = limit.row, limit.snapshot.window_us
  local age_in_windows = floor(row[UPDATED_AT] / window_us) - floor(occurred_at_us / window_us)
  if age_in_windows <= 1 then
    local window_column = age_in_windows == 0 and CURRENT or PREVIOUS
    set_columns(row, 1, window_column, max(row[window_column] + amount, 0))
  end
  if occurred_at_us + window_us <= row[UPDATED_AT] then
    return
  end
  local slice_us = rolling.get_slice_length(window_us)
  local slice, column = floor(occurred_at_us / slice_us), #row - 1
  while column >= FIRST_SLICE and floor(row[column] / slice_us) > slice do
    column = column - 2
  end
  if column < FIRST_SLICE or floor(row[column] / slice_us) < slice then
    if amount <= 0 then
      return
    end
    column = column + 2
    table.insert(row, column, 0)
    table.insert(row, column, 0)
  end
  amount = max(amount, -row[column + 1])
  local last_call_us = max(row[column], occurred_at_us)
  set_columns(row, 0, column, last_call_us, column + 1, row[column + 1] + amount)
  row.slice_total = row.slice_total + amount
end

-- Returns false for the refund of a call from before the limit was added or renamed.
local function track_call(limit, amount, call)
  local is_new, now_us = limit.row[1] == 0, limit.context.now_us
  if call.is_admitted and not is_new and now_us >= limit.row[UPDATED_AT] then
    return true
  end
  local row = get_row(limit.context.rows, keys.BALANCES,
    limit.snapshot.field .. FIRST_CALL_SUFFIX, 0, FIRST_CALL_AT)
  local time_us = call.occurred_at_us or now_us
  local is_earliest = is_new or time_us < row[FIRST_CALL_AT]
  if is_earliest and amount > 0 and (is_new or not call.estimate) then
    set_columns(row, 1, FIRST_CALL_AT, call.estimate and now_us or time_us)
  end
  return amount > 0 or not is_earliest
end

-- The provider's last report included the final usage of the calls before it, so a correction of
-- one only changes how much of that report is unattributed.
function rolling.add_amount(limit, amount, call)
  local row = limit.row
  if amount == 0 or not track_call(limit, amount, call) then
    return
  elseif row[UNATTRIBUTED] > 0 and (call.is_replayed or not call.lease_us)
    and call.occurred_at_us <= row[UNATTRIBUTED_AT]
    and call.occurred_at_us + limit.snapshot.window_us > row[UPDATED_AT] then
    local attributed = min(amount, row[UNATTRIBUTED])
    set_columns(row, 1, UNATTRIBUTED, row[UNATTRIBUTED] - attributed)
    amount = amount - attributed
  end
  if amount ~= 0 then
    local now_us = row[UPDATED_AT]
    add_usage(limit, amount, call.is_admitted and now_us or min(call.occurred_at_us, now_us))
  end
end

function rolling.apply_remaining(limit, remaining, reported_at_us)
  local row, missing = limit.row, limit.size - remaining - compute_used(limit)
  if missing > 0 and reported_at_us + limit.snapshot.window_us > row[UPDATED_AT] then
    add_usage(limit, missing, row[UPDATED_AT])
    set_columns(row, 0, UNATTRIBUTED, row[UNATTRIBUTED] + missing, UNATTRIBUTED_AT, row[UPDATED_AT])
  end
end

function rolling.get_usage(limit)
  local row, used = limit.row, compute_used(limit)
  local reset_at_us = compute_estimate(limit) > 0 and find_estimate_time(limit, 0) or nil
  if row.slice_total > 0 then
    reset_at_us = max(reset_at_us or 0, row[#row - 1] + limit.snapshot.window_us)
  end
  return { used = used, reset_at_us = reset_at_us, unattributed = min(row[UNATTRIBUTED], used) }
end

function rolling.estimate_duration(limit, amount, total, size)
  local later_calls = total / amount - floor(max(size - compute_used(limit), 0) / amount)
  return math.ceil(max(later_calls, 0) / max(floor(size / amount), 1)) * limit.snapshot.window_us
end

return require("rules/limits/interface")(rolling)
