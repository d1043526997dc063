-- Computes the usage of a window of whole days from the daily totals.
--
-- `counter` is a `Counter` (src/store/protocol/policy_snapshot.rs). If the totals cannot tell
-- whether a call was inside a limit's window, it counts, so that no edit of the policy frees usage.
local constants = require("runtime/constants")
local format_date = require("runtime/date")
local keys = require("runtime/keys")
local row_cache = require("runtime/row_cache")
local zone_changes = require("rules/zone_changes")

local Column, TOTALS_WIDTH, DAY_US = constants.LedgerColumn, constants.TOTALS_WIDTH, 86400e6
local COLUMNS = {
  calls = Column.CALLS, units = Column.UNITS, cost_micros = Column.COST,
  billed_units = Column.BILLED_UNITS,
}

-- Returns the scopes whose totals are summed. A scope `is_local` if the dates of its totals are
-- those of the window's time zone.
local function list_sources(context, counter, first_day, last_day)
  local sources = {}
  local local_scopes = counter.local_scopes or not counter.member_scopes and counter.scope or ""
  for scope in string.gmatch(local_scopes, "[^ ]+") do
    -- A price period has no `starts_at_us`. It goes by the dates that the invoice has.
    local is_local = not counter.starts_at_us or counter.starts_at_us
      >= zone_changes.save_zone(context, string.match(scope, ":([^/]+)"), counter.zone_id)
    sources[#sources + 1] = { scope = scope, is_local = is_local }
  end
  for scope in string.gmatch(counter.member_scopes or "", "[^ ]+") do
    sources[#sources + 1] = { scope = scope }
  end
  if string.find(counter.scope, "^pool:") then
    local member_count = #sources
    require("rules/pool_members")
      .add_former_members(context, counter.scope, sources, first_day, last_day)
    for index = member_count + 1, #sources do
      sources[index].is_local = counter.zone_id and zone_changes.has_kept_zone(context,
        string.match(sources[index].scope, ":(.*)"), counter.zone_id, counter.starts_at_us)
    end
  end
  return sources
end

-- Returns the part of the window's usage that the totals of `utc_day` have.
local function sum_day(context, counter, sources, utc_day, dates)
  local rows, column, sum = context.rows, COLUMNS[counter.measure], 0
  local key = keys.TOTALS_PREFIX .. dates[utc_day]
  local expires_at_s = (utc_day + 1 + context.history_days) * 86400
  if not row_cache.has_open_rows(rows, key)
    and not row_cache.hash_exists(rows, key, expires_at_s) then
    return 0
  end
  for _, source in ipairs(sources) do
    local prefix, amount = utc_day == source.last_day and counter.scope .. " " or "", 0
    for day = utc_day - 1, utc_day <= (source.last_day or utc_day) and utc_day + 1 or -1 do
      local is_in_window = day >= counter.first_day and day < counter.first_day + counter.day_count
      local field = source.scope .. " " .. dates[day]
      if is_in_window or not source.is_local then
        amount = amount
          + row_cache.get_row(rows, key, prefix .. field, expires_at_s, TOTALS_WIDTH)[column]
      end
      if counter.zone_prefix and not (is_in_window or source.is_local) then
        field = counter.zone_prefix .. field
        amount = amount - row_cache.get_row(rows, key, field, expires_at_s, TOTALS_WIDTH)[column]
      end
    end
    -- Another pool may have added to the zone totals since the provider left this one.
    sum = sum + (utc_day == source.last_day and math.max(amount, 0) or amount)
  end
  return sum
end

return function(context, counter)
  -- A local day can begin or end in an adjacent UTC day.
  local first_day, last_day = counter.first_day - 1, counter.first_day + counter.day_count
  if counter.starts_at_us then
    first_day = math.floor(counter.starts_at_us / DAY_US)
    last_day = math.ceil(counter.ends_at_us / DAY_US) - 1
  end
  local sources, dates, sum = list_sources(context, counter, first_day, last_day), {}, 0
  for day = first_day - 1, last_day + 1 do
    dates[day] = format_date(day)
  end
  for utc_day = first_day, last_day do
    sum = sum + sum_day(context, counter, sources, utc_day, dates)
  end
  return counter.measure == "calls" and sum * constants.ONE_UNIT or sum
end
