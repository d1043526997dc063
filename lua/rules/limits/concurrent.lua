-- The `concurrent` limit: at most `size` in open permits. A record or the lease's end frees a slot.
--
-- Slots are members of a sorted set, named "PERMIT_ID AMOUNT" and scored by the end of their lease.
-- So a late record can free only its own slot. A row holds their total, so that a batch reads only
-- the slots that have expired since the last one.
--
-- The row is mirrored and restored, and the set is not. Slots that the row counts and the set lacks
-- are "unlisted". They stay open until their records arrive or the last of their leases ends.
local constants = require("runtime/constants")
local keys = require("runtime/keys")
local row_cache = require("runtime/row_cache")
local ONE_UNIT, Reason = constants.ONE_UNIT, constants.Reason
local defer_command, set_columns = row_cache.defer_command, row_cache.set_columns
local redis_call, format, max, min = redis.call, string.format, math.max, math.min

-- LISTED is the total of the set's slots that end after UPDATED_AT, and none ends after LAST_END.
-- In another EPOCH the set may differ from the row. No unlisted slot began after UNLISTED_AT.
local UPDATED_AT, LISTED, LAST_END, EPOCH, UNLISTED, UNLISTED_END, UNLISTED_AT = 2, 3, 4, 5, 6, 7, 8
local MIRROR_EPOCH = -1
-- A denial reads at most this many slots to compute its wait.
local MAX_READ_COUNT = 1024

local concurrent = {
  holds_slots = true,
  grants_in_bulk = false, is_cumulative = false, accepts_remaining = false,
}

local function parse_amount(member)
  return tonumber(string.match(member, "%d+$"))
end

-- Returns the total of the stored slots that end after `after_us`, and by `until_us` if it is set.
local function sum_slots(limit, after_us, until_us)
  local key, total, min_score = limit.snapshot.key, 0, format("(%d", after_us)
  local max_score = until_us and format("%d", until_us) or "+inf"
  if limit.measure == "calls" then
    return redis_call("ZCOUNT", key, min_score, max_score) * ONE_UNIT
  end
  local members = redis_call("ZRANGE", key, min_score, max_score, "BYSCORE", "LIMIT", "0", "-1")
  for index = 1, #members do
    total = total + parse_amount(members[index])
  end
  return total
end

-- Counts the whole set. Whatever it lacks of `expected_total` becomes unlisted.
local function recount_slots(limit, expected_total)
  local row, now_us = limit.row, limit.context.now_us
  local missing = expected_total > 0 and expected_total - sum_slots(limit, row[UPDATED_AT]) or 0
  if missing > 0 then
    set_columns(row, 1, UNLISTED, row[UNLISTED] + missing,
      UNLISTED_END, max(row[UNLISTED_END], row[LAST_END]),
      UNLISTED_AT, max(now_us, row[UPDATED_AT]))
  end
  return sum_slots(limit, now_us)
end

-- Advances the row to the time of the batch.
local function update_totals(limit)
  local row, now_us = limit.row, limit.context.now_us
  local epoch = limit.context.rows.epoch or MIRROR_EPOCH
  if row[UNLISTED_END] <= now_us then
    row[UNLISTED], row[UNLISTED_END], row[UNLISTED_AT] = 0, 0, 0
  end
  local listed, last_end_us = row[LAST_END] > now_us and row[LISTED] or 0, row[LAST_END]
  local needs_recount = row[1] == 0 or row[EPOCH] ~= epoch
  if listed > 0 or needs_recount then
    last_end_us = tonumber(redis_call("ZRANGE", limit.snapshot.key, "-1", "-1", "WITHSCORES")[2])
  end
  if needs_recount or not last_end_us then
    listed = recount_slots(limit, listed)
  elseif now_us < row[UPDATED_AT] then
    listed = listed + sum_slots(limit, now_us, row[UPDATED_AT])
  elseif listed > 0 then
    listed = listed - sum_slots(limit, row[UPDATED_AT], now_us)
  end
  -- Saving the result keeps the next batch from reading the same slots.
  if listed > 0 and (needs_recount or listed ~= row[LISTED]) or listed == 0 and row[LISTED] > 0 then
    row_cache.add_to_columns(row, 1)
  end
  row[UPDATED_AT], row[LISTED], row[LAST_END], row[EPOCH] = now_us, listed, last_end_us or 0, epoch
end

-- Several snapshots can name one limit, so the batch's state is on the cached row. `changes` maps
-- each slot that the batch added to its end, and each that it freed to false.
function concurrent.load_state(limit)
  local rows, field = limit.context.rows, limit.snapshot.field
  local row = row_cache.get_row(rows, keys.CONCURRENT, field, 0, UNLISTED_AT)
  limit.row = row
  if row_cache.mark_derived(row) then
    row.changes, row.has_new_slots = {}, nil
    update_totals(limit)
  end
end

-- Returns the total of the open slots, the time by which all have ended, and the unlisted total.
function concurrent.get_totals(limit)
  local row = limit.row
  return row[LISTED] + row[UNLISTED], max(row[LAST_END], row[UNLISTED_END]), row[UNLISTED]
end

-- Returns the open slots, earliest end first, and the time up to which that list is complete if it
-- was cut off after `max_count` stored slots.
local function list_open_slots(limit, max_count)
  local row = limit.row
  local slots = { { ends_at_us = row[UNLISTED_END], amount = row[UNLISTED] } }
  local stored = redis_call("ZRANGE", limit.snapshot.key, format("(%d", limit.context.now_us),
    "+inf", "BYSCORE", "LIMIT", "0", format("%d", max_count), "WITHSCORES")
  for index = 1, #stored, 2 do
    if row.changes[stored[index]] == nil then
      slots[#slots + 1] =
        { ends_at_us = tonumber(stored[index + 1]), amount = parse_amount(stored[index]) }
    end
  end
  for member, ends_at_us in pairs(row.changes) do
    slots[#slots + 1] =
      ends_at_us and { ends_at_us = ends_at_us, amount = parse_amount(member) } or nil
  end
  table.sort(slots, function(a, b)
    return a.ends_at_us < b.ends_at_us
  end)
  return slots, #stored == 2 * max_count and tonumber(stored[#stored])
end

-- Returns the time by which slots of `amount` in total have ended, or a lower bound of it.
local function find_release_time(limit, amount, max_count)
  local slots, complete_until_us = list_open_slots(limit, max_count)
  local released = 0
  for _, slot in ipairs(slots) do
    released = released + slot.amount
    if released >= amount and slot.ends_at_us <= (complete_until_us or math.huge) then
      return slot.ends_at_us
    end
  end
  if complete_until_us and max_count < MAX_READ_COUNT then
    return find_release_time(limit, amount, 4 * max_count)
  end
  return complete_until_us or limit.row[LAST_END]
end

function concurrent.check_limit(limit, amount, size)
  if amount > size then
    return constants.INFINITY, size > 0 and Reason.TOO_LARGE or Reason.CONCURRENCY
  end
  local excess = limit.row[LISTED] + limit.row[UNLISTED] + amount - size
  if excess > 0 then
    return find_release_time(limit, excess, 1) - limit.context.now_us, Reason.CONCURRENCY
  end
end

-- Returns the end of a slot, false if this batch has freed it, or nil if the set lacks it.
local function find_slot(limit, member)
  local ends_at_us = limit.row.changes[member]
  if ends_at_us == nil then
    return tonumber(redis_call("ZSCORE", limit.snapshot.key, member))
  end
  return ends_at_us
end

-- An unlisted slot outlasts its lease. A permit's TTL shows that lease, unless the memory cap has
-- shortened the TTL.
local function may_be_unlisted(limit, permit)
  local lease_us = (permit.ttl_ms - constants.ID_TTL_AFTER_LEASE_MS) * 1000
  return permit.granted_at_us <= limit.row[UNLISTED_AT]
    and (lease_us <= 0 or permit.granted_at_us + lease_us > limit.row[UNLISTED_AT])
end

function concurrent.release_slot(limit, permit_id, permit)
  if not permit_id then
    return
  end
  local row, amount = limit.row, limit.measure == "calls" and ONE_UNIT or permit.units
  local member = format("%s %d", permit_id, amount)
  local ends_at_us = find_slot(limit, member)
  if ends_at_us and ends_at_us > limit.context.now_us then
    row.changes[member] = false
    row_cache.add_to_columns(row, 1, LISTED, -amount)
    defer_command(limit.context.rows, "ZREM", limit.snapshot.key, member)
  elseif ends_at_us == nil and row[UNLISTED] > 0 and may_be_unlisted(limit, permit) then
    row.changes[member] = false
    row_cache.add_to_columns(row, 1, UNLISTED, -min(amount, row[UNLISTED]))
  end
end

-- A batch removes more expired slots than it can add, but too few to delay Redis.
local function remove_expired_slots(context, key)
  local expired = redis_call("ZRANGE", key, "-inf", format("%d", context.now_us), "BYSCORE",
    "LIMIT", "0", format("%d", min(20 + 2 * #context.ids, 2000)))
  if #expired > 0 then
    defer_command(context.rows, "ZREM", key, unpack(expired))
  end
end

local function add_slot(limit, member, amount, ends_at_us)
  local context, row, key = limit.context, limit.row, limit.snapshot.key
  local is_open = (find_slot(limit, member) or 0) > context.now_us
  local last_end_us = row[LISTED] > 0 and max(row[LAST_END], ends_at_us) or ends_at_us
  set_columns(row, 1, LISTED, row[LISTED] + (is_open and 0 or amount), LAST_END, last_end_us)
  row.changes[member] = ends_at_us
  if not row.has_new_slots then
    remove_expired_slots(context, key)
  end
  defer_command(context.rows, "ZADD", key, format("%d", ends_at_us), member)
  if not row.has_new_slots then
    -- The set outlives the longest lease by at least an hour.
    local expires_at_s = (math.floor(context.now_us / 3600e6) + 2) * 3600 + constants.MAX_LEASE_S
    defer_command(context.rows, "EXPIREAT", key, format("%d", expires_at_s))
    row.has_new_slots = true
  end
end

function concurrent.add_amount(limit, amount, call)
  if call.estimate then
    limit.kind.release_slot(limit, call.permit_id, call.estimate)
  elseif call.permit_id and amount > 0
    and call.occurred_at_us + call.lease_us > limit.context.now_us then
    local member = format("%s %d", call.permit_id, amount)
    add_slot(limit, member, amount, call.occurred_at_us + call.lease_us)
  end
end

-- Must be called when a mirror's later copy replaces the `encoded_row` at `field`. The set may then
-- list slots that were released, so all become unlisted, unless the row is of the current `epoch`.
function concurrent.discard_slots(rows, field, encoded_row, epoch)
  if encoded_row and cjson.decode(encoded_row)[EPOCH] ~= epoch then
    defer_command(rows, "DEL", keys.SLOTS_PREFIX .. field)
  end
end

function concurrent.get_usage(limit)
  return { used = limit.row[LISTED] + limit.row[UNLISTED] }
end

function concurrent.estimate_duration()
  return 0
end

return require("rules/limits/interface")(concurrent)
