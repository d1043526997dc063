-- Keeps each provider's time zone, in which its totals are dated, and when that last changed.
local keys = require("runtime/keys")
local row_cache = require("runtime/row_cache")

local VERSION, ZONE_ID, CHANGED_AT = 1, 2, 3

local zone_changes = {}

-- Returns the time of the provider's last change of zone, or 0. `zone_id` is nil for UTC.
function zone_changes.save_zone(context, provider_name, zone_id)
  local row = row_cache.get_row(context.rows, keys.ZONES, provider_name, 0, CHANGED_AT)
  if row[VERSION] == 0 or row[ZONE_ID] ~= (zone_id or 0) then
    row_cache.set_columns(row, 1,
      ZONE_ID, zone_id or 0, CHANGED_AT, row[VERSION] > 0 and context.now_us or 0)
  end
  return row[CHANGED_AT]
end

function zone_changes.has_kept_zone(context, provider_name, zone_id, since_us)
  local row = row_cache.get_row(context.rows, keys.ZONES, provider_name, 0, CHANGED_AT)
  return row[ZONE_ID] == zone_id and row[CHANGED_AT] <= since_us
end

return zone_changes
