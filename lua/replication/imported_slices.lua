-- Merges a `rolling` limit from another deployment's backup, and counts each call once.
--
-- A limit's slices are the sum of what each deployment has contributed. The hash DEPLOYMENTS keeps
-- the contribution of each other deployment in the row `ID FIELD`. That row has the version of the
-- limit's row in that deployment, and then alternates each slice's last call time and amount.
local keys = require("runtime/keys")
local rolling = require("rules/limits/rolling")
local row_cache = require("runtime/row_cache")
local FIRST_SLICE, UPDATED_AT, max = rolling.FIRST_SLICE, rolling.UPDATED_AT, math.max

local imported_slices = {}

-- Returns the deployment id and the limit's field, if `field` is that of a contribution.
function imported_slices.parse_field(field)
  local id, limit_field = string.match(field, "^(%d+) (.+)")
  return tonumber(id), limit_field
end

-- Adds `sign` times the slices of `row` to `slices`, which maps each index to a time and an amount.
local function add_slices(slices, row, first_column, sign, slice_us)
  for column = first_column, #row, 2 do
    local index = math.floor(row[column] / slice_us)
    local slice = slices[index] or { 0, 0 }
    slices[index] = { max(slice[1], row[column]), slice[2] + sign * (row[column + 1] or 0) }
  end
  return slices
end

local function append_slices(row, slices)
  local indexes = {}
  for index, slice in pairs(slices) do
    indexes[#indexes + 1] = slice[2] > 0 and index or nil
  end
  table.sort(indexes)
  for _, index in ipairs(indexes) do
    row[#row + 1], row[#row + 2] = unpack(slices[index])
  end
  return row
end

-- Returns the backup's contributions by deployment id, including that of its own deployment.
local function list_contributions(request, field, backup_row, slice_us)
  local contributions, own_slices = {}, add_slices({}, backup_row, FIRST_SLICE, 1, slice_us)
  for index = 1, #request.deployment_rows, 2 do
    local id, limit_field = imported_slices.parse_field(request.deployment_rows[index])
    if limit_field == field then
      contributions[id] = cjson.decode(request.deployment_rows[index + 1])
      add_slices(own_slices, contributions[id], 2, -1, slice_us)
    end
  end
  contributions[request.origin] = append_slices({ backup_row[1] }, own_slices)
  return contributions
end

-- Returns the merged encoding. `request` is a `MergeRowsRequest`, and `stored` may be false.
function imported_slices.merge_row(rows, request, own_id, field, stored, incoming)
  local slice_us = rolling.get_slice_length(request.rolling_limits[field][1])
  local row = row_cache.pad_row(stored and cjson.decode(stored) or {}, FIRST_SLICE - 1)
  local backup_row = row_cache.pad_row(cjson.decode(incoming), FIRST_SLICE - 1)
  local slices, has_changed = add_slices({}, row, FIRST_SLICE, 1, slice_us), false
  for id, contribution in pairs(list_contributions(request, field, backup_row, slice_us)) do
    local contribution_field = string.format("%d %s", id, field)
    local earlier = row_cache.get_row(rows, keys.DEPLOYMENTS, contribution_field, 0, 1)
    if id ~= own_id and contribution[1] > earlier[1] then
      add_slices(add_slices(slices, earlier, 2, -1, slice_us), contribution, 2, 1, slice_us)
      row_cache.put_encoded_row(rows, keys.DEPLOYMENTS, contribution_field, 0,
        row_cache.encode_row(contribution))
      has_changed = true
    end
  end
  local newer = backup_row[UPDATED_AT] > row[UPDATED_AT] and backup_row or row
  local merged = append_slices({ row[1] + 1, unpack(newer, UPDATED_AT, FIRST_SLICE - 1) }, slices)
  return has_changed and row_cache.encode_row(merged) or stored or incoming
end

return imported_slices
