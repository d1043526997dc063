-- The registry of replicas, and which of them may have made grants that Redis has not seen.
--
-- A member is a MessagePack map. Besides the fields of replication/holders.lua, it has:
--   incarnation, heartbeat_number  identify its last heartbeat
--   metadata_json, epoch, writer_ids, synchronized, declines_reservation  from that heartbeat
--   server_epoch                   Redis's own epoch at that heartbeat
--   last_seen_ms, timed_out_at_ms  when that heartbeat arrived, and when Redis noticed its absence
--   synchronized_at_us             the member's time when Redis last had all of its decisions
--   rejoin_generation              the last rejoin generation that it has seen
--   allowance_divisor              by how much it would divide a rate if it were disconnected now
--   policy_digest                  identifies its policy (see replication/rolling_windows.lua)
--   is_unconfirmed                 it has sent no heartbeat since Redis lost data
local compute_divisor = require("replication/allowance_fractions").compute_divisor
local holders = require("replication/holders")
local keys = require("runtime/keys")
local limit_sizes = require("replication/limit_sizes")
local rolling_windows = require("replication/rolling_windows")
local row_cache = require("runtime/row_cache")
local writers = require("replication/writers")
local call, max, min = redis.call, math.max, math.min

local membership = {}

local function load_members()
  local members, ids_and_entries = {}, call("HGETALL", keys.MEMBERS)
  for index = 1, #ids_and_entries, 2 do
    members[ids_and_entries[index]] = cmsgpack.unpack(ids_and_entries[index + 1])
  end
  return members
end

-- Returns a stored partition as the parameters of replication/allowance.lua, or nothing if no
-- replica other than `reachable_id` is unreachable.
function membership.decode_partition(encoded, reachable_id)
  local partition_id, divisors_by_id = cmsgpack.unpack(encoded)
  local divisors = {}
  for id, divisor in pairs(divisors_by_id) do
    divisors[#divisors + 1] = id ~= reachable_id and divisor or nil
  end
  return divisors[1] and { partition_id = partition_id, unreachable_divisors = divisors }
end

-- Ends a member's reservations as part of a batch. Its writers stay, because its log may yet come.
function membership.release_member(context, id)
  if context.sender then
    local members = load_members()
    members[id] = nil
    row_cache.defer_command(context.rows, "HDEL", keys.MEMBERS, id)
    row_cache.defer_command(context.rows, holders.build_save_command(members))
  end
end

local function set_member(state, id, member)
  state.has_changed = state.has_changed or not (member and state.members[id])
  state.members[id], state.modified_ids[id] = member, true
end

-- After a data loss, adopts the newest list of members that any replica has from before it.
local function restore_members(state, known)
  local restored_sequence = tonumber(call("HGET", keys.META, "members_seq"))
  if not restored_sequence or known.sequence <= restored_sequence then
    return
  end
  call("HSET", keys.META, "members_seq", string.format("%d", known.sequence))
  for id, member in pairs(state.members) do
    if member.is_unconfirmed and state.has_same_origin then
      set_member(state, id, nil)
    end
  end
  for _, peer in ipairs(known.peers) do
    if not state.members[peer.id] then
      set_member(state, peer.id, {
        fraction = peer.fraction, acknowledged = peer.acknowledged, is_unconfirmed = true,
        expires_at_us = peer.expires_at_us, metadata_json = peer.metadata_json,
        last_seen_ms = state.now_ms, rejoin_generation = state.generation, synchronized_at_us = 0,
      })
    end
  end
end

-- Deletes the writers that `member` had and no longer lists in `current_writers`.
local function retire_writers(state, member, current_writers)
  local is_current = {}
  for _, writer in ipairs(current_writers) do
    is_current[writer[1]] = true
  end
  for _, id in ipairs(member.writer_ids or {}) do
    if not is_current[id] then
      writers.retire_writer(state.rows, id, state.request.now_us)
    end
  end
end

-- Updates the sender's entry. It holds what it reports, or what it held before if Redis lacks some
-- of its grants.
local function register_sender(state, sender)
  local request, held = state.request, sender.reservation
  local member = state.members[sender.id] or { fraction = 0, synchronized_at_us = request.now_us }
  if sender.synchronized then
    retire_writers(state, member, request.writers)
    member.writer_ids, member.synchronized_at_us = {}, request.now_us
    for index, writer in ipairs(request.writers) do
      member.writer_ids[index] = writer[1]
    end
  end
  held = held and held.fraction > 0 and held
    or { fraction = 0, acknowledged = state.sequence, expires_at_us = 0 }
  local kept = not sender.synchronized and member.fraction > 0 and member or held
  member.fraction, member.acknowledged, member.expires_at_us = max(held.fraction, kept.fraction),
    min(held.acknowledged, kept.acknowledged), max(held.expires_at_us, kept.expires_at_us)
  member.incarnation, member.heartbeat_number = sender.incarnation, sender.heartbeat_number
  member.synchronized, member.epoch = sender.synchronized, request.epoch
  member.declines_reservation = sender.declines_reservation
  member.metadata_json, member.policy_digest = sender.metadata_json, sender.policy_digest
  member.server_epoch = state.epoch
  member.last_seen_ms, member.rejoin_generation = state.now_ms, state.generation
  member.timed_out_at_ms, member.is_unconfirmed = nil, nil
  set_member(state, sender.id, member)
  return member
end

-- Notes which members have timed out. Such a member is removed once its grace period is over and
-- no window is left in which it may have granted anything.
local function expire_members(state)
  local request, now_ms = state.request, state.now_ms
  for id, member in pairs(state.members) do
    if max(member.last_seen_ms, member.timed_out_at_ms or 0) > now_ms then
      -- Redis's clock has gone back.
      member.last_seen_ms, state.modified_ids[id] = min(member.last_seen_ms, now_ms), true
      member.timed_out_at_ms = member.timed_out_at_ms and min(member.timed_out_at_ms, now_ms)
    end
    -- The grace period starts when Redis notices, since Redis itself may have been down.
    if not member.timed_out_at_ms
      and now_ms - member.last_seen_ms > request.heartbeat_timeout_ms then
      member.timed_out_at_ms, state.modified_ids[id] = now_ms, true
    end
    local holds_until_us = member.fraction > 0
      and member.expires_at_us + (request.longest_window_us or math.huge) or 0
    if member.timed_out_at_ms and now_ms > member.timed_out_at_ms + request.grace_ms
      and min(request.now_us, now_ms * 1000) > holds_until_us then
      set_member(state, id, nil)
    end
  end
end

-- Stores the divisor of each unreachable member, and returns them as a list. The partition
-- keeps its id for as long as any of its members stays unreachable.
local function save_partition(state, unreachable_ids, replica_count)
  if #unreachable_ids == 0 then
    call("HDEL", keys.META, "partition")
    return {}
  end
  local stored = call("HGET", keys.META, "partition") or cmsgpack.pack(0, {})
  local stored_id, stored_divisors = cmsgpack.unpack(stored)
  local partition_id, divisors_by_id, divisors = state.now_ms, {}, {}
  for index, id in ipairs(unreachable_ids) do
    divisors[index] =
      state.members[id].allowance_divisor or compute_divisor(replica_count, {})
    divisors_by_id[id] = divisors[index]
    partition_id = stored_divisors[id] and stored_id or partition_id
  end
  call("HSET", keys.META, "partition", cmsgpack.pack(partition_id, divisors_by_id))
  return divisors
end

-- Adds the members to `response`, and stores the allowances and policies that they may be using.
local function describe_members(state, response)
  local request, now_ms, unreachable_ids, active_members = state.request, state.now_ms, {}, {}
  local resumed_at_ms, timeout_ms = state.resumed_at_ms or 0, request.heartbeat_timeout_ms
  -- No list has a replica that joined just before a loss, so a wait lasts at least two heartbeats.
  local waited_ms = now_ms - max(state.last_loss_ms or 0, state.restarted_at_ms or 0, resumed_at_ms)
  local awaits_unlisted = waited_ms < timeout_ms / 6
  response.replicas, response.replica_count = {}, 0
  for id, member in pairs(state.members) do
    local is_unreachable = member.timed_out_at_ms ~= nil or not member.synchronized
      or member.rejoin_generation < state.generation
    if now_ms <= (member.timed_out_at_ms or now_ms) + request.grace_ms then
      response.replica_count, active_members[id] = response.replica_count + 1, member
      unreachable_ids[#unreachable_ids + 1] = is_unreachable and id or nil
    end
    response.pending_since_us =
      min(response.pending_since_us or math.huge, member.synchronized_at_us)
    if state.restoring_epoch and (member.epoch ~= state.restoring_epoch or awaits_unlisted)
      and now_ms - max(member.last_seen_ms, state.last_loss_ms, resumed_at_ms) <= timeout_ms then
      response.restoring = true
    end
    -- After a restart or a failover, any member's next heartbeat may show that Redis has lost data.
    local restarted_at_ms = state.restarted_at_ms
    if restarted_at_ms and (member.server_epoch ~= state.epoch or awaits_unlisted)
      and (member.timed_out_at_ms or now_ms) >= restarted_at_ms
      and now_ms - max(restarted_at_ms, resumed_at_ms) <= timeout_ms then
      response.awaits_members = true
    end
    response.replicas[#response.replicas + 1] = {
      id = id, last_seen_ms = member.last_seen_ms, unreachable = is_unreachable,
      metadata_json = member.metadata_json, fraction = member.fraction,
      acknowledged = member.acknowledged, expires_at_us = member.expires_at_us,
    }
  end
  response.divisor = compute_divisor(response.replica_count,
    save_partition(state, unreachable_ids, response.replica_count))
  local has_sizes = request.member and limit_sizes.save_sizes(state.members, request.member)
  response.has_policy = rolling_windows.save_policies(active_members, request.member) and has_sizes
end

-- Returns the sender's entry, unless its heartbeat is outdated or another process has its id.
local function apply_heartbeat(state, response)
  local request, sender = state.request, state.request.member
  local stored = sender and state.members[sender.id] or {}
  response.is_superseded = sender and (stored.incarnation or 0) > sender.incarnation
  if response.is_superseded or sender and stored.incarnation == sender.incarnation
    and stored.heartbeat_number >= sender.heartbeat_number then
    return nil
  end
  local member = sender and register_sender(state, sender)
  -- Redis has a leaving replica's whole log: it shut down cleanly, or its log was reconciled.
  local leaving_member = state.members[request.leaving_replica_id]
  -- A request that arrives late must not unregister a process that has started since.
  if leaving_member
    and (leaving_member.incarnation or 0) <= (request.leaving_incarnation or math.huge) then
    retire_writers(state, leaving_member, {})
    set_member(state, request.leaving_replica_id, nil)
  end
  return member ~= leaving_member and member
end

-- Applies a heartbeat. `state` has its `request`, `rows`, `now_ms`, the change `sequence` and the
-- `epoch`, and `restarted_at_ms` until all members have confirmed a new Redis process. After a
-- data loss it also has `last_loss_ms`, `restoring_epoch` while mirrors are being
-- merged, `is_new_loss` and `has_same_origin`. `resumed_at_ms` postpones the end of either wait.
-- Returns the response's membership fields, and whether a member or a fraction has changed.
function membership.update_members(state)
  local request, response = state.request, {}
  state.members, state.modified_ids = load_members(), {}
  -- A reconnecting replica cannot tell which others were also disconnected. So it starts a new
  -- generation, and each other replica counts as unreachable until its next heartbeat.
  state.generation = call("HINCRBY", keys.META, "round", request.reconnecting and 1 or 0)
  for id, member in pairs(state.is_new_loss and state.members or {}) do
    member.is_unconfirmed, state.modified_ids[id] = true, true
  end
  if request.known_members and request.known_members.epoch ~= state.epoch then
    restore_members(state, request.known_members)
  end
  local previous = request.member and state.members[request.member.id]
  local previous_fraction = previous and previous.fraction
  local member = apply_heartbeat(state, response)
  expire_members(state)
  if member and member.synchronized and not member.declines_reservation
    and member.epoch == state.epoch and not state.restoring_epoch then
    response.fraction = holders.compute_fraction(state.members, request.member.id)
    member.fraction = max(member.fraction, response.fraction)
    member.expires_at_us = max(member.expires_at_us, request.now_us + request.reservation_ttl_us)
  end
  describe_members(state, response)
  if member and member.synchronized then
    member.allowance_divisor = response.divisor
  end
  for id in pairs(state.modified_ids) do
    if state.members[id] then
      call("HSET", keys.MEMBERS, id, cmsgpack.pack(state.members[id]))
    else
      call("HDEL", keys.MEMBERS, id)
    end
  end
  call(holders.build_save_command(state.members))
  return response, state.has_changed or member and member.fraction ~= previous_fraction
end

return membership
