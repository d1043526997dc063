-- Entry script: merges rows from a mirror or a backup into the store (replication/row_merge.lua).
--
-- Input:  an encoded `MergeRowsRequest` (src/store/protocol/row_transfer.rs)
-- Output: { OK, encoded number of rows written }, { STALE } if Redis has been emptied again, or
--         { DATA_LOST, missing key } if a backup has a key that Redis has evicted
local constants = require("runtime/constants")
local deployments = require("replication/deployments")
local imported_slices = require("replication/imported_slices")
local keys = require("runtime/keys")
local merge_zones = require("replication/independent_rows").merge_zones
local repeated_refunds = require("replication/repeated_refunds")
local row_cache = require("runtime/row_cache")
local row_merge = require("replication/row_merge")
local call, request = redis.call, cmsgpack.unpack(ARGV[1])
local change_feed = request.is_replicated and require("replication/change_feed")

local sequence, origin, loss_sequence =
  unpack(call("HMGET", keys.META, "sequence", "origin", "loss_seq"))
sequence, origin = tonumber(sequence), tonumber(origin)
if not origin then
  return { constants.Status.STALE }
elseif request.new_origin then
  origin = deployments.inherit_id(request.origin, request.new_origin)
  call("HSET", keys.META,
    "origin", string.format("%d", origin), "row_epoch", string.format("%d", request.now_us))
end

-- Merging an older copy of an evicted key would hide its loss. The key stays missing instead, which
-- starts a restoration from all mirrors.
for index = change_feed and #request.hashes or 0, 1, -1 do
  local key = request.hashes[index].key
  if change_feed.is_evicted(key, request.now_us, tonumber(loss_sequence)) then
    if not request.mirror_epoch then
      return { constants.Status.DATA_LOST, key }
    end
    table.remove(request.hashes, index)
  end
end

local row_epoch = tonumber(call("HGET", keys.META, "row_epoch")) or 0
local rows, written_count, corrections = row_cache.create_cache(), 0, {}
local source_epoch, own_epoch =
  deployments.get_first_epoch(request.origin), deployments.get_first_epoch(origin)
local is_foreign_backup = not request.mirror_epoch and source_epoch ~= own_epoch
  and (not deployments.has_data(rows, origin, request.origin)
    or deployments.is_imported({ rows = rows, deployment_id = origin }, request.origin))

local function create_merger(key)
  local merge_row = row_merge.create_merger(key, source_epoch, own_epoch)
  return not is_foreign_backup and merge_row or function(field, stored, incoming)
    if key == keys.ROLLING and request.rolling_limits[field] then
      return imported_slices.merge_row(rows, request, origin, field, stored, incoming)
    elseif key == keys.DEPLOYMENTS and imported_slices.parse_field(field) then
      return stored
    elseif key == keys.ZONES and stored and not string.find(field, ":", 1, true) then
      return merge_zones(stored, incoming, request.exported_at_us)
    end
    return merge_row(field, stored, incoming)
  end
end

for _, hash in ipairs(request.hashes) do
  local merge_row = create_merger(hash.key)
  if string.find(hash.key, keys.JOB_PREFIX, 1, true) then
    -- Each copy of a job expires some time after its own last call.
    hash.expires_at_s = math.max(hash.expires_at_s,
      request.is_replicated and require("replication/change_feed").get_expiry(hash.key) or 0)
    row_cache.postpone_expiry(rows, hash.key, hash.expires_at_s)
  end
  for index = 1, #hash.fields_and_rows, 2 do
    local field, incoming = unpack(hash.fields_and_rows, index, index + 1)
    local stored = call("HGET", hash.key, field)
    local merged = merge_row(field, stored, incoming)
    if merged ~= stored then
      row_cache.put_encoded_row(rows, hash.key, field, hash.expires_at_s, merged)
      written_count = written_count + 1
      if change_feed and hash.key == keys.CONCURRENT then
        require("rules/limits/concurrent").discard_slots(rows, field, stored, row_epoch)
      end
      corrections[#corrections + 1] =
        repeated_refunds.find_correction(hash, field, stored, incoming, merged)
    end
  end
end
if request.origin ~= origin then
  deployments.mark_merged(rows, origin, request.origin, request.mirror_epoch ~= nil)
  table.insert(request.hashes, { key = keys.DEPLOYMENTS, expires_at_s = 0 })
end
row_cache.flush_rows(rows, request.now_us)

local corrected_rows = row_cache.create_cache(row_epoch)
for _, correction in ipairs(corrections) do
  repeated_refunds.post_correction(corrected_rows, correction)
end
local mirror_epoch = tonumber(request.mirror_epoch)
for _, hash in ipairs(mirror_epoch and request.hashes or {}) do
  if string.find(hash.key, keys.PERMITS_PREFIX, 1, true) == 1 then
    require("replication/revocations").revoke_settlements(corrected_rows, hash, mirror_epoch)
  elseif string.find(hash.key, keys.LOG_PREFIX, 1, true) == 1 then
    require("replication/repeated_replays").revoke_replay(corrected_rows, hash, mirror_epoch)
  end
end
for _, hash in ipairs((row_cache.flush_rows(corrected_rows, request.now_us))) do
  table.insert(request.hashes, hash)
end

if written_count > 0 then
  -- A changed policy digest makes the next batch rebuild its counters from the merged totals.
  call("HSET", keys.META, "policy", "")
  if rows.hashes[keys.OVERRIDES] then
    call("HSET", keys.META, "controls", string.format("%d", constants.INFINITY))
  end
end
if change_feed then
  -- Unchanged hashes are published too, since the feeds themselves may have been lost.
  local existing = {}
  for _, hash in ipairs(request.hashes) do
    if call("EXISTS", hash.key) == 1 then
      table.insert(existing,
        { key = hash.key, expires_at_s = hash.expires_at_s, is_expiry_set = true })
    end
  end
  change_feed.publish_changes(sequence, existing, "")
else
  call("HSET", keys.META, "last_write", "")
end
return { constants.Status.OK, cmsgpack.pack(written_count) }
