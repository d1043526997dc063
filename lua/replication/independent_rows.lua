-- Merges rows that are not sums and may not descend from one another, so that their versions do not
-- order them. Each function takes the stored and the incoming encoding, and returns the merged one.
local encode_row = require("runtime/row_cache").encode_row
local rolling = require("rules/limits/rolling")
local FIRST_SLICE, UPDATED_AT = rolling.FIRST_SLICE, rolling.UPDATED_AT

local independent_rows = {}

-- Column 2 is the end of a pause or an override, or the time of a rate's last call.
function independent_rows.keep_later_time(stored, incoming)
  local row, other_row = cjson.decode(stored), cjson.decode(incoming)
  return other_row[1] > row[1] and (other_row[2] or 0) >= (row[2] or 0) and incoming or stored
end

-- Merges the rows of rules/zone_changes.lua. The totals that a backup has dated in another zone
-- end at `exported_at_us`.
function independent_rows.merge_zones(stored, incoming, exported_at_us)
  local row, other_row = cjson.decode(stored), cjson.decode(incoming)
  local zone_id = row[2] or 0
  local changed_at_us = zone_id == (other_row[2] or 0) and (other_row[3] or 0) or exported_at_us
  return changed_at_us > (row[3] or 0) and encode_row({ row[1] + 1, zone_id, changed_at_us })
    or stored
end

local function add_slices(amounts, row, after_us)
  for column = FIRST_SLICE, #row, 2 do
    if row[column] > after_us then
      amounts[row[column]] = math.max(amounts[row[column]] or 0, row[column + 1] or 0)
    end
  end
end

-- Keeps the slices of both copies of a `rolling` limit. If they have the same origin, the copy with
-- the higher version lacks only those from after its last update.
function independent_rows.merge_rolling(stored, incoming, has_same_origin)
  local row, other_row, later = cjson.decode(stored), cjson.decode(incoming), stored
  if other_row[1] > row[1] then
    row, other_row, later = other_row, row, incoming
  end
  local amounts, times_us = {}, {}
  add_slices(amounts, row, 0)
  add_slices(amounts, other_row, has_same_origin and row[UPDATED_AT] or 0)
  for time_us in pairs(amounts) do
    times_us[#times_us + 1] = time_us
  end
  table.sort(times_us)
  local merged, newer = { row[1] }, (other_row[UPDATED_AT] or 0) > (row[UPDATED_AT] or 0)
  for column = UPDATED_AT, FIRST_SLICE - 1 do
    merged[column] = (newer and other_row or row)[column] or 0
  end
  for _, time_us in ipairs(times_us) do
    merged[#merged + 1], merged[#merged + 2] = time_us, amounts[time_us]
  end
  merged[1] = merged[1] + (encode_row(merged) == later and 0 or 1)
  return encode_row(merged)
end

return independent_rows
