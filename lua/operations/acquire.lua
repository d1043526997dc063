-- Decides a group of acquisitions that have the same parameters.
--
-- Input:  `count` ids from `first_id_index`, fingerprint, lease_us, is_anonymous,
--         has_recall_timed_out, owner_id, and a `RoutingInput` (src/store/protocol/input.rs)
-- Output: for each id granted, queued, recalling, denied or CONFLICT
--
-- The new grants of a batch have consecutive sequence numbers, which their results omit.
local accounts = require("rules/accounts")
local circuit_breaker = require("rules/circuit_breaker")
local constants = require("runtime/constants")
local grants = require("rules/grants")
local idempotency = require("runtime/idempotency")
local ledger = require("rules/ledger")
local permits = require("rules/permits")
local pricing = require("rules/pricing")
local routing = require("rules/routing")
local add_result = require("runtime/batch_context").add_result
local ONE_UNIT, Rejection = constants.ONE_UNIT, constants.Rejection

-- Notes that a retry has received `grant`, so that nothing refunds it as undelivered.
local function pin_grant(context, grant, id_index)
  require("replication/pins").pin_for_retry(context, grant, context.ids[id_index])
  require("rules/repeated_grants").add_grant(context, grant, context.ids[id_index])
  grant.deployment_id = context.deployment_id
  if grant.sequence > 0 and not permits.is_settled(context, grant) then
    permits.add_repetition(context, grant, permits.Repetition.COUNT, 1)
    grant.is_open_repetition = true
  end
  return grant
end

local function open_granted_account(context, request, grant)
  for _, index in ipairs(request.provider_indexes) do
    local provider = context.providers[index]
    if provider.name == string.match(grant.provider, "[^/ ]+") then
      return accounts.open_caller(context, provider, request)
    end
  end
end

-- Returns the result of a retry, or nothing if the id is new, has expired or was refunded.
local function repeat_grant(context, request, id_index)
  local grant = grants.find_grant(context.idempotency, id_index)
  if not grant or grant.expires_at_us <= context.now_us
    or grant.sequence > 0 and permits.is_refunded(context, grant) then
    return nil
  elseif grant.fingerprint ~= request.fingerprint then
    return { rejected = Rejection.CONFLICT }
  end
  local account = open_granted_account(context, request, grant)
  local denial = account and context.reserve_repetition and grant.sequence > 0
    and not permits.is_settled(context, grant)
    and context.reserve_repetition(account, request, grant, context.ids[id_index])
  if denial then
    return { denied = { denials = { denial } } }
  end
  pin_grant(context, grant, id_index)
  if grant.degraded == nil then
    grant.degraded = grant.writer_id >= constants.MIN_OUTAGE_WRITER_ID
  end
  if account then
    grant.record_promptly, grant.extra_parts = account.holds_slots, account.parts and {}
    for position = 2, account.parts and #account.parts or 0 do
      local part_index = request.extra_id_indexes[position - 1]
      local part = grants.find_grant(context.idempotency, part_index)
      grant.extra_parts[#grant.extra_parts + 1] = part and pin_grant(context, part, part_index)
    end
  end
  return { granted = grant }
end

-- Returns the part at `position` of a call that has several SKUs.
local function build_part_call(call, position)
  return setmetatable(call.parts[position], { __index = call })
end

local function create_grant(context, account, call, denials)
  local lease_ms = math.ceil(call.lease_us / 1000)
  local grant = {
    provider = account.label or account.provider.name, granted_at_us = context.now_us,
    units = call.units,
    ttl_ms = math.min(lease_ms + constants.ID_TTL_AFTER_LEASE_MS, context.max_ttl_ms),
    cost_micros = call.cost_micros, price_version = pricing.get_version(account.price),
    writer_id = context.writer_id, deployment_id = context.deployment_id,
    degraded = context.is_disconnected or nil, record_promptly = account.holds_slots or nil,
    denials = denials and denials[1] and denials, idempotency_record = nil,
  }
  grant.idempotency_record = grants.create_record(context.idempotency, grant)
  return { granted = grant }
end

-- Returns whether the provider that a waiter has waited for can grant its call now.
local function is_turn_due(request, call)
  if not call.waiter or not request.provider_indexes[2] or not request.position.is_candidate then
    return false
  end
  accounts.quote_call(call.waiter.account, call)
  return not routing.check_account(call.waiter.account, call)
end

-- Returns the result and, if it is a grant, the account to charge.
local function decide_call(context, request, call)
  local denials, account, denial
  if is_turn_due(request, call) then
    account = call.waiter.account
  else
    denials, account, denial = routing.choose_account(context, request, call)
  end
  if account and not denial and call.needs_recall then
    denial = require("replication/reservations").recall_reservations(account, call)
    if not call.waiter then
      return { recalling = denial }
    end
    -- The waiter moves to the queue of the recalled limit, so that it delays no other scope.
    local result =
      require("rules/waiting/flows").enqueue_call(account, request, call, denial, { denial })
    result.queued.is_recalling = true
    return result
  elseif account and not denial then
    call.lease_us = request.lease_us or account.provider.lease_us
    return create_grant(context, account.parts and account.parts[1] or account,
      account.parts and build_part_call(call, 1) or call, denials), account
  elseif account then
    return require("rules/waiting/flows").enqueue_call(account, request, call, denial, denials)
  end
  return { denied = { denials = denials } }
end

-- Queues the calls after `index` in the flow that `result` names, if the last of them may wait too.
-- One decision then suffices, whose cost grows with the queue. Returns their result and number.
local function enqueue_following(context, request, call, result, index, last_index)
  local count = 0
  while index + count < last_index and not context.idempotency.values[index + count + 1] do
    count = count + 1
  end
  if count < 2 or request.provider_indexes[2] then
    return nil
  end
  local flow = require("rules/waiting/flows").get_flow(context, result.queued)
  flow.count = flow.count + count - 1
  local last_result = decide_call(context, request, call)
  if last_result.queued then
    return last_result, count
  end
  flow.count = flow.count - count + 1
end

-- Charges `call`. Returns true if it is the probe of a paused provider.
local function charge_grant(context, account, call)
  accounts.charge_grant(account, call, context.is_disconnected)
  if call.would_deny then
    ledger.add_subtotals(account, constants.LedgerColumn.WOULD_DENY_CALLS, 1)
  end
  if account.sku then
    circuit_breaker.count_grants(context, account.sku, call.lease_us, call.count)
  end
  return not account.is_extra and circuit_breaker.count_grants(context, account.provider,
    call.lease_us, call.count, account.sku and call.units == 0)
end

-- Gives permits like `grant` to the ids from `first_index`, up to `last_index` or the next id that
-- has a record. Returns their number.
local function issue_permits(context, request, account, grant, first_index, last_index)
  local sequence = permits.get_last_sequence(context, grant) + 1
  local count = last_index - first_index + 1
  if not request.is_anonymous then
    count = idempotency.save_numbered_records(context.idempotency, first_index, last_index,
      request.fingerprint, grant.idempotency_record, sequence)
  end
  grant.sequence = sequence + count - 1
  permits.commit_permit(context, grant)
  grant.sequence = nil

  local runs = context.new_grants or {}
  local length = #runs
  context.new_grants, context.first_sequence = runs, context.first_sequence or sequence
  runs[length + 1], runs[length + 2], runs[length + 3], runs[length + 4] =
    first_index, count, grant.provider, account.consumer.name
  runs[length + 5], runs[length + 6], runs[length + 7], runs[length + 8] =
    grant.units, grant.cost_micros, grant.price_version, grant.ttl_ms
  return count
end

-- Charges a call that has several SKUs, and issues a permit for each. `grant` is that of the first.
local function grant_parts(context, request, account, call, grant)
  grant.extra_parts, grant.record_promptly = {}, account.holds_slots or nil
  for position, part in ipairs(account.parts) do
    local part_call = build_part_call(call, position)
    local index = request.extra_id_indexes[position - 1] or request.first_id_index
    local part_grant = position == 1 and grant or create_grant(context, part, part_call).granted
    part_call.permit_id, part_call.is_admitted = context.ids[index], not call.would_deny
    grant.record_promptly = charge_grant(context, part, part_call) or grant.record_promptly
    issue_permits(context, request, part, part_grant, index, index)
    if position > 1 then
      part_grant.sequence = permits.get_last_sequence(context, part_grant)
      grant.extra_parts[position - 1] = part_grant
    end
  end
end

return function(context, request)
  local values = context.idempotency.values
  -- The nil fields size the table for its later fields, which saves a rehash.
  local call = {
    count = 1, calls = ONE_UNIT, units = request.units, cost_micros = 0,
    occurred_at_us = context.now_us, usages = request.usages,
    has_recall_timed_out = request.has_recall_timed_out,
    lease_us = nil, permit_id = nil, is_admitted = nil,
  }
  -- A waiter is a group of its own.
  local waiter = request.position
    and require("rules/waiting/flows").open_waiter(context, request, call)
  if waiter and request.position.is_speculative and waiter.progress.result then
    return waiter.progress.result
  end
  call.waiter = waiter
  local index, last_index = request.first_id_index, request.first_id_index + request.count - 1
  local result, account, bulk_count, has_queued
  while index <= last_index do
    local count, repeated = 1, values[index] and repeat_grant(context, request, index)
    if repeated then
      add_result(context, repeated, 1)
    else
      -- Charging never frees capacity. So a denial holds for the rest of the group, and so does
      -- the choice of a provider for as long as the call fits at the same cost.
      call.would_deny = nil
      local is_unchanged = result and (result.denied or result.recalling) or account
        and pricing.quote_cost(context, account.price, call.units) == call.cost_micros
        and not routing.check_account(account, call) and not call.needs_recall
      if not is_unchanged then
        result, account = decide_call(context, request, call)
      end
      if account and account.parts then
        -- A call that may have several SKUs is a group of its own.
        grant_parts(context, request, account, call, result.granted)
      elseif account then
        call.permit_id, call.is_admitted = context.ids[index], not call.would_deny
        if charge_grant(context, account, call) then
          result.granted.record_promptly = true
        end
        -- The following calls that certainly fit are charged in one step.
        bulk_count = (not is_unchanged or bulk_count > 0)
          and routing.count_available(account, call, last_index - index) or 0
        count = issue_permits(context, request, account, result.granted, index, index + bulk_count)
        if count > 1 then
          local extra = count - 1
          charge_grant(context, account, {
            is_admitted = true, count = extra, calls = extra * ONE_UNIT, units = extra * call.units,
            cost_micros = extra * call.cost_micros, lease_us = call.lease_us, request_offset = 1,
          })
        end
      end
      add_result(context, result, count)
      if result.queued and not has_queued then
        local shared_result, shared_count =
          enqueue_following(context, request, call, result, index, last_index)
        if shared_result then
          add_result(context, shared_result, shared_count)
        end
        has_queued, count = true, count + (shared_count or 0)
      end
    end
    index = index + count
  end
  if waiter and not (result and result.queued) then
    require("rules/waiting/flows").remove_waiter(context, waiter, account == waiter.account)
  end
end
