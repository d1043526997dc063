-- The usage of a quota or budget that its provider has reported and Quotakeeper has not counted.
--
-- A report's *gap* is the usage that it shows, less that of all calls made by its time. So a later
-- correction of one of those calls changes the gap, and not the total. The unattributed usage is
-- the larger gap of two reports: the one that had the largest, and the latest.
--
-- An edit of the time zone or the period gives a limit another window. So the hash ZONES has a copy
-- of the larger gap, at the limit's field, which that window takes over.
local keys = require("runtime/keys")
local row_cache = require("runtime/row_cache")
local max = math.max

local LARGEST_GAP, LARGEST_AT, LATEST_GAP, LATEST_AT, POLICY_VERSION = 2, 3, 4, 5, 6
-- The columns of the counter's row. HAS_REPORT is positive once there is a row of reports.
local UNATTRIBUTED, HAS_REPORT = 4, 6

-- The columns of the copy. The last two identify the window of its report.
local COPY_GAP, COPY_AT, COPY_START, COPY_LENGTH = 2, 3, 4, 5
local MIN_MONTH_DAYS, DAY_US = 28, 86400e6

local reported_usage =
  { SUFFIX = " reported", UNATTRIBUTED = UNATTRIBUTED, HAS_REPORT = HAS_REPORT }

local function get_row(limit)
  local snapshot = limit.snapshot
  limit.report_row = limit.report_row or row_cache.get_row(limit.context.rows, snapshot.key,
    snapshot.field .. reported_usage.SUFFIX, snapshot.expires_at_s, POLICY_VERSION)
  return limit.report_row
end

local function get_copy_row(limit)
  return row_cache.get_row(limit.context.rows, keys.ZONES, limit.snapshot.field, 0, COPY_LENGTH)
end

-- Returns a length that is the same for all windows of one period.
local function get_period_length(snapshot)
  return snapshot.window_us or math.min(snapshot.day_count, MIN_MONTH_DAYS) * DAY_US
end

local function save_copy(limit, row)
  local snapshot, copy = limit.snapshot, get_copy_row(limit)
  local gap = max(row[LARGEST_GAP], row[LATEST_GAP])
  local time_us = math.min(row[LATEST_AT], snapshot.ends_at_us - 1)
  local length_us = get_period_length(snapshot)
  if time_us >= copy[COPY_AT] and (gap ~= copy[COPY_GAP]
    or snapshot.starts_at_us ~= copy[COPY_START] or length_us ~= copy[COPY_LENGTH]) then
    row_cache.set_columns(copy, 1, COPY_GAP, gap, COPY_AT, time_us)
    row_cache.set_columns(copy, 0, COPY_START, snapshot.starts_at_us, COPY_LENGTH, length_us)
  end
end

local function update_counter(limit, row)
  local change = max(row[LARGEST_GAP], row[LATEST_GAP], 0) - limit.row[UNATTRIBUTED]
  if change ~= 0 then
    row_cache.add_to_columns(limit.row, 1, UNATTRIBUTED, change)
  end
  if not limit.will_save_copy and limit.snapshot.ends_at_us then
    limit.will_save_copy = true
    table.insert(limit.context.finalizers, function()
      save_copy(limit, row)
    end)
  end
end

local function mark_reported(limit)
  if (limit.row[HAS_REPORT] or 0) <= 0 then
    row_cache.add_to_columns(row_cache.pad_row(limit.row, HAS_REPORT), 1, HAS_REPORT, 1)
  end
end

-- Takes over the gap of another window that is not longer, until this one gets a report.
function reported_usage.take_over_report(limit)
  local snapshot, copy = limit.snapshot, get_copy_row(limit)
  local time_us, gap, length_us = copy[COPY_AT], copy[COPY_GAP], get_period_length(snapshot)
  local is_shorter = copy[COPY_LENGTH] < length_us
  if time_us >= snapshot.starts_at_us and time_us < snapshot.ends_at_us and (is_shorter
    or copy[COPY_LENGTH] == length_us and copy[COPY_START] ~= snapshot.starts_at_us) then
    local row = get_row(limit)
    gap = is_shorter and limit.row[UNATTRIBUTED] > 0 and max(gap, limit.row[UNATTRIBUTED]) or gap
    mark_reported(limit)
    row_cache.set_columns(row, 1, LARGEST_GAP, gap, LARGEST_AT, time_us)
    row_cache.set_columns(row, 0, LATEST_GAP, gap, LATEST_AT, time_us, POLICY_VERSION, 0)
    update_counter(limit, row)
  end
end

function reported_usage.add_report(limit, gap)
  local row, now_us = get_row(limit), limit.context.now_us
  mark_reported(limit)
  if row[POLICY_VERSION] ~= limit.context.policy_version then
    -- A merge, which changes the policy version, may have added calls that the gaps include.
    -- Version 1 stored only the unattributed usage.
    local unattributed = row[1] == 0 and limit.row[UNATTRIBUTED] or 0
    row_cache.set_columns(row, 0, LARGEST_GAP, unattributed > 0 and unattributed or gap,
      LARGEST_AT, now_us, POLICY_VERSION, limit.context.policy_version)
  elseif row[LATEST_GAP] >= row[LARGEST_GAP] then
    row_cache.set_columns(row, 0, LARGEST_GAP, row[LATEST_GAP], LARGEST_AT, row[LATEST_AT])
  end
  row_cache.set_columns(row, 1, LATEST_GAP, gap, LATEST_AT, now_us)
  update_counter(limit, row)
end

-- Applies the `amount` that the counter has just been charged for a call at `occurred_at_us`.
function reported_usage.add_past_usage(limit, amount, occurred_at_us)
  local row = get_row(limit)
  if row[1] > 0 and occurred_at_us <= row[LATEST_AT] then
    row_cache.set_columns(row, 1, LATEST_GAP, row[LATEST_GAP] - amount,
      LARGEST_GAP, row[LARGEST_GAP] - (occurred_at_us <= row[LARGEST_AT] and amount or 0))
    update_counter(limit, row)
  end
end

return reported_usage
