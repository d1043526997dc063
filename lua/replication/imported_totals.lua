-- Merges a backup's totals of one price period, and computes what repricing their units costs.
--
-- The *excess* of some totals is their cost less the price list's for their billed units. Only
-- costs that callers or operators give, and edits of the price list, change it. After the
-- repricing, the store's excess is its own and the backup's, less what the two have in common.
-- `totals` is an `ActionInput::Totals` (src/store/protocol/input.rs).
local batch_context = require("runtime/batch_context")
local constants = require("runtime/constants")
local deployments = require("replication/deployments")
local rebuild_counter = require("rules/counter_rebuild")
local row_cache = require("runtime/row_cache")
local row_merge = require("replication/row_merge")
local compute_total_cost = require("rules/pricing").compute_total_cost
local BILLED_UNITS, COST = constants.LedgerColumn.BILLED_UNITS, constants.LedgerColumn.COST
local TOTALS_WIDTH = constants.TOTALS_WIDTH

local function decode_totals(encoded_row)
  return row_cache.pad_row(cjson.decode(encoded_row), TOTALS_WIDTH)
end

local function add_totals(sum, row, sign)
  sum.units, sum.cost = sum.units + sign * row[BILLED_UNITS], sum.cost + sign * row[COST]
end

local function replace_row(row, new_row)
  for column = math.max(#row, #new_row), 1, -1 do
    row[column] = new_row[column]
  end
  row_cache.add_to_columns(row, 0)
end

-- Returns the sums of the backup and of what it has added, and the number of rows written.
local function merge_totals(context, totals)
  local backup, added, row_count = { units = 0, cost = 0 }, { units = 0, cost = 0 }, 0
  for _, hash in ipairs(totals.hashes) do
    local merge_row = row_merge.create_merger(hash.key, deployments.get_first_epoch(totals.origin),
      deployments.get_first_epoch(context.deployment_id))
    for index = 1, #hash.fields_and_rows, 2 do
      local field, incoming = unpack(hash.fields_and_rows, index, index + 1)
      local row = row_cache.get_row(context.rows, hash.key, field, hash.expires_at_s, TOTALS_WIDTH)
      local stored = row[1] > 0 and row_cache.encode_row(row)
      local merged = merge_row(field, stored, incoming)
      add_totals(backup, decode_totals(incoming), 1)
      if merged ~= stored then
        add_totals(added, row, -1)
        replace_row(row, decode_totals(merged))
        add_totals(added, row, 1)
        row_count = row_count + 1
      end
    end
  end
  return backup, added, row_count
end

-- Returns the change of the period's cost, and the number of rows written.
return function(context, price, totals)
  local function compute_excess(units, cost)
    return cost - compute_total_cost(price, units)
  end
  local cost_counter = setmetatable({ measure = "cost_micros" }, { __index = price })
  local units, cost = rebuild_counter(context, price), rebuild_counter(context, cost_counter)
  local backup, added, row_count = merge_totals(context, totals)
  if row_count == 0 then
    return 0, 0
  end
  batch_context.invalidate_counters(context)
  local own_excess = compute_excess(units, cost)
  local backup_excess = compute_excess(backup.units, backup.cost)
  local common_excess = compute_excess(backup.units - added.units, backup.cost - added.cost)
  -- If both have repriced the same calls, the common rows have those calls and neither repricing.
  if own_excess == 0 or backup_excess == 0 then
    common_excess = 0
  elseif totals.has_repricing and own_excess == backup_excess and added.units < backup.units then
    common_excess = own_excess
  end
  return own_excess + backup_excess - common_excess
    - compute_excess(units + added.units, cost + added.cost), row_count
end
