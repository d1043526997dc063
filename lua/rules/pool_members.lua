-- Keeps a pool's members, so that a rebuild of its counters includes those that have left.
--
-- A provider's calls as a member are also posted to its *pool totals*. On the last UTC day that has
-- those, they are the part of the provider's totals from before it left.
--
-- A provider that joins brings its earlier calls. Their permits do not name the pool, so the hash
-- MEMBERSHIPS_PREFIX .. provider has a row for each pool. Its version is the time up to which
-- that pool has all of the provider's calls.
local constants = require("runtime/constants")
local format_date = require("runtime/date")
local keys = require("runtime/keys")
local row_cache = require("runtime/row_cache")
local Column, TOTALS_WIDTH, DAY_US = constants.LedgerColumn, constants.TOTALS_WIDTH, 86400e6

local pool_members = {}

-- Returns the row of `prefix` and the local `day` in the totals of `utc_day`.
local function get_totals_row(context, utc_day, prefix, day)
  return row_cache.get_summed_row(context.rows, keys.TOTALS_PREFIX .. format_date(utc_day),
    prefix .. " " .. format_date(day), (utc_day + 1 + context.history_days) * 86400, TOTALS_WIDTH)
end

local function get_membership_row(context, provider_name, pool_scope)
  return row_cache.get_row(context.rows, keys.MEMBERSHIPS_PREFIX .. provider_name, pool_scope, 0, 1)
end

-- Returns a time that no call in the totals is later than. A batch with a later time than this one
-- may have reached Redis first.
local function get_latest_call_time(context)
  local time = context.sender and redis.call("TIME")
  local lag_us = time and time[1] * 1e6 + time[2] - context.now_us or 0
  return context.now_us + (lag_us > 0 and lag_us <= constants.MAX_CLOCK_JUMP_US and lag_us or 0)
end

-- Makes the provider's pool totals equal to its own.
local function save_member(context, pool_scope, scope, today)
  local membership = get_membership_row(context, string.match(scope, ":(.*)"), pool_scope)
  context.latest_call_us = context.latest_call_us or get_latest_call_time(context)
  if context.latest_call_us > membership[1] then
    row_cache.add_to_columns(membership, context.latest_call_us - membership[1])
  end
  for day = today - 1, today + 1 do
    local row = get_totals_row(context, today, scope, day)
    local pool_row = get_totals_row(context, today, pool_scope .. " " .. scope, day)
    for column = Column.CALLS, TOTALS_WIDTH do
      if row[column] ~= pool_row[column] or day == today and pool_row[Column.VERSION] == 0 then
        row_cache.add_to_columns(pool_row, 1, column, row[column] - pool_row[column])
      end
    end
  end
end

-- Returns the last UTC day from `first_day` to `last_day` on which `scope` was a member, if any.
local function find_last_day(context, pool_scope, scope, first_day, last_day)
  for utc_day = last_day, first_day, -1 do
    for day = utc_day - 1, utc_day + 1 do
      if get_totals_row(context, utc_day, pool_scope .. " " .. scope, day)[Column.VERSION] > 0 then
        return utc_day
      end
    end
  end
end

-- Stores the members in `sources`, and appends each provider that has left between the two UTC
-- days, with its `last_day`.
function pool_members.add_former_members(context, pool_scope, sources, first_day, last_day)
  local key, is_member = keys.POOL_PREFIX .. string.match(pool_scope, ":(.*)"), {}
  local today = math.floor(context.now_us / DAY_US)
  for _, source in ipairs(sources) do
    local row = row_cache.get_row(context.rows, key, source.scope, 0, 1)
    is_member[source.scope] = true
    if row[1] == 0 then
      row_cache.add_to_columns(row, 1)
    end
    save_member(context, pool_scope, source.scope, today)
  end
  for _, scope in ipairs(redis.call("HKEYS", key)) do
    local day = not is_member[scope]
      and find_last_day(context, pool_scope, scope, first_day, math.min(last_day, today))
    sources[#sources + 1] = day and { scope = scope, last_day = day } or nil
  end
end

-- Returns the pools that count the provider's call at `time_us`, although its snapshot lacks them.
-- Each maps to the field of its pool totals, or to false if it sums the provider's own of that day.
function pool_members.find_former_pools(context, provider, time_us)
  local key, totals_fields, pools = keys.MEMBERSHIPS_PREFIX .. provider.name, {}, {}
  if not row_cache.hash_exists(context.rows, key, 0) then
    return pools
  end
  for _, field in ipairs(provider.totals_fields or {}) do
    totals_fields[field] = true
  end
  for _, pool_scope in ipairs(redis.call("HKEYS", key)) do
    local field = pool_scope .. " " .. provider.scope .. " " .. provider.local_date
    local until_us = not totals_fields[field]
      and get_membership_row(context, provider.name, pool_scope)[1]
    if until_us and time_us <= until_us then
      pools[pool_scope] = math.floor(time_us / DAY_US) == math.floor(until_us / DAY_US) and field
    end
  end
  return pools
end

return pool_members
