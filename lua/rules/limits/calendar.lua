-- The `quota` and `budget` limits: at most `size` per calendar window, or in total for a balance.
--
-- The row stores the used amount, never the remaining one, so an edited limit keeps its usage.
local constants = require("runtime/constants")
local ledger = require("rules/ledger")
local pacing = require("rules/limits/pacing")
local reported_usage = require("rules/limits/reported_usage")
local row_cache = require("runtime/row_cache")
local add_to_columns = row_cache.add_to_columns
local INFINITY, Reason, floor, max = constants.INFINITY, constants.Reason, math.floor, math.max

-- TRANSFERRED is usage that the limit's window in another time zone has also counted.
local USED, POLICY_VERSION, TRANSFERRED = ledger.COUNTER_USED, ledger.COUNTER_POLICY_VERSION, 5
local UNATTRIBUTED, HAS_REPORT = reported_usage.UNATTRIBUTED, reported_usage.HAS_REPORT

-- The column of the row that holds the time of a counter's earliest call.
local FIRST_CALL_AT = 2

local calendar = {
  FIRST_CALL_SUFFIX = " since", UNATTRIBUTED = UNATTRIBUTED,
  grants_in_bulk = true, is_cumulative = true, accepts_remaining = true,
  holds_slots = false,
}

-- A change of time zone can shift an hourly window, which no totals can rebuild. So it gets the
-- usage of the other windows that it overlaps, less what it has given to them. Returns that amount.
local function transfer_usage(limit)
  local rows, snapshot, amount = limit.context.rows, limit.snapshot, 0
  for _, window in ipairs(snapshot.shifted_windows) do
    local row = row_cache.get_summed_row(rows, window[1], snapshot.field, window[2],
      constants.COUNTER_WIDTH)
    if row[USED] > row[TRANSFERRED] then
      amount = amount + row[USED] - row[TRANSFERRED]
      add_to_columns(row, 1, TRANSFERRED, row[USED] - row[TRANSFERRED])
    end
  end
  local returned = math.min(amount, row_cache.pad_row(limit.row, TRANSFERRED)[TRANSFERRED])
  if amount > 0 then
    add_to_columns(limit.row, 1, USED, amount - returned, TRANSFERRED, -returned)
  end
  return amount - returned
end

-- Sets `limit.added_usage` if the counter has just been brought up to date with the policy.
function calendar.load_state(limit)
  local context, snapshot = limit.context, limit.snapshot
  local row, change = ledger.get_counter_row(context, snapshot, UNATTRIBUTED)
  limit.row = row
  if change then
    limit.added_usage = change
    reported_usage.take_over_report(limit)
  elseif snapshot.shifted_windows and row[POLICY_VERSION] ~= context.policy_version
    and context.now_us < snapshot.ends_at_us then
    limit.added_usage = transfer_usage(limit)
    reported_usage.take_over_report(limit)
    if row[1] > 0 then
      row_cache.set_columns(row, 1, POLICY_VERSION, context.policy_version)
    end
  end
end

function calendar.get_remaining(limit, size)
  return size - limit.row[USED] - limit.row[UNATTRIBUTED]
end

function calendar.get_reset_wait(limit)
  local ends_at_us = limit.snapshot.ends_at_us
  return ends_at_us and ends_at_us - limit.context.now_us or INFINITY,
    limit.measure == "cost_micros" and Reason.BUDGET or Reason.QUOTA
end

function calendar.check_limit(limit, amount, size)
  if amount > size - limit.row[USED] - limit.row[UNATTRIBUTED] then
    local wait_us, reason = calendar.get_reset_wait(limit)
    if amount > size then
      return INFINITY, size > 0 and Reason.TOO_LARGE or reason
    end
    return wait_us, reason
  end
end

-- Applies pacing to the `wait_us` and `reason` that `check_limit` has returned. The third result is
-- true if the call would fit but for pacing.
function calendar.check_pacing(limit, amount, wait_us, reason)
  local reset_wait_us, exhausted_reason = calendar.get_reset_wait(limit)
  if wait_us == reset_wait_us and reason == exhausted_reason then
    return wait_us + pacing.compute_offset(limit, amount, limit.snapshot.next_window_us), reason
  elseif amount > 0 and wait_us ~= INFINITY then
    local pacing_wait_us = pacing.compute_wait(limit, calendar.get_usage(limit).used + amount)
    if pacing_wait_us >= reset_wait_us then
      -- The last units are allowed only at the end of the window, where the next one begins.
      pacing_wait_us =
        reset_wait_us + pacing.compute_offset(limit, amount, limit.snapshot.next_window_us)
    end
    if pacing_wait_us > (wait_us or 0) then
      return pacing_wait_us, exhausted_reason, true
    end
  end
  return wait_us, reason
end

function calendar.count_available(limit, amount, size)
  return floor(calendar.get_remaining(limit, size) / amount)
end

local function get_first_call_row(limit, field)
  local snapshot = limit.snapshot
  return row_cache.get_row(limit.context.rows, snapshot.key,
    field .. calendar.FIRST_CALL_SUFFIX, snapshot.expires_at_s, FIRST_CALL_AT)
end

-- Returns whether the counter was charged for `call`. One that is not rebuilt from the totals lacks
-- the calls from before its limit was added or renamed, so it keeps the time of its earliest call.
-- A free call counts too, because its refund at a higher tier lowers the cost of later ones.
local function track_call(limit, amount, call)
  local row = get_first_call_row(limit, limit.snapshot.field)
  local is_earliest = row[1] == 0 and limit.row[USED] == 0
    or call.occurred_at_us < row[FIRST_CALL_AT]
  if is_earliest and amount >= 0 then
    row_cache.set_columns(row, 1, FIRST_CALL_AT, call.occurred_at_us)
  end
  return amount >= 0 or not is_earliest
end

-- Like `track_call`, for a pool, which lacks a provider's calls from before that provider joined.
-- The permit of such a call names the pool if it was sent again for a retry.
local function track_member(limit, amount, call, provider)
  if get_first_call_row(limit, limit.snapshot.field)[1] == 0 then
    -- The counter began with the usage of another window, whose members are not known.
    return true
  end
  local row = get_first_call_row(limit, limit.snapshot.field .. " " .. provider.name)
  local is_earliest = row[1] == 0 or call.occurred_at_us < row[FIRST_CALL_AT]
  if is_earliest and amount >= 0 and not call.estimate then
    row_cache.set_columns(row, 1, FIRST_CALL_AT, call.occurred_at_us)
  end
  -- Version 1 kept no such time.
  return amount >= 0 or not is_earliest or call.estimate and call.estimate.settlement_index
end

function calendar.add_amount(limit, amount, call, account)
  local snapshot = limit.snapshot
  if not (snapshot.day_count or snapshot.has_all_calls) and call.occurred_at_us
    and (amount ~= 0 or call.units > 0 and not call.estimate) then
    local is_pool = string.sub(snapshot.scope, 1, 5) == "pool:"
    if not track_call(limit, amount, call)
      or is_pool and not track_member(limit, amount, call, account.provider) then
      return
    end
  end
  if amount == 0 then
    return
  end
  add_to_columns(limit.row, call.count, USED, amount)
  if (call.is_replayed or not call.lease_us) and (limit.row[HAS_REPORT] or 0) > 0 then
    reported_usage.add_past_usage(limit, amount, call.occurred_at_us or 0)
  end
end

function calendar.apply_remaining(limit, remaining)
  reported_usage.add_report(limit, limit.size - remaining - limit.row[USED])
end

function calendar.get_usage(limit)
  local used, unattributed = limit.row[USED], limit.row[UNATTRIBUTED]
  local reset_at_us = limit.snapshot.ends_at_us
  return {
    used = used + unattributed, unattributed = unattributed, reset_at_us = reset_at_us,
    paced_size = limit.snapshot.pacing_lead_us and pacing.get_paced_size(limit),
  }
end

function calendar.estimate_duration(limit, amount, total, size)
  local window_us = limit.snapshot.window_us
  local later_calls = total / amount - max(floor(limit.kind.get_remaining(limit, size) / amount), 0)
  local is_paced = limit.snapshot.pacing_lead_us
  if later_calls <= 0 or not window_us then
    local used = math.min(calendar.get_usage(limit).used + math.ceil(total), limit.size)
    return is_paced and pacing.compute_wait(limit, used) or 0
  end
  local window_calls = max(floor(size / amount), 1)
  local window_count = math.ceil(later_calls / window_calls)
  local last_amount = math.ceil((later_calls - (window_count - 1) * window_calls) * amount)
  return calendar.get_reset_wait(limit) + (window_count - 1) * window_us
    + (is_paced and pacing.compute_offset(limit, last_amount, window_us) or 0)
end

return require("rules/limits/interface")(calendar)
