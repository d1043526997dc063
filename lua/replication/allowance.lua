-- The part of each `rate`, `rolling` and `concurrent` limit that a batch may use in a partition.
--
-- A disconnected replica uses 1/divisor of a rate, and of what remained of the other two kinds when
-- the partition began (replication/baselines.lua). Redis withholds the same amount for each
-- unreachable replica, and at most half in total.
--
-- Each limit kind is wrapped in one that enforces this, so the rules need not know of it.
local accounts = require("rules/accounts")
local allowance_fractions = require("replication/allowance_fractions")
local baselines = require("replication/baselines")
local concurrent = require("rules/limits/concurrent")
local constants = require("runtime/constants")
local rate = require("rules/limits/rate")
local rolling = require("rules/limits/rolling")
local ONE_UNIT, OnOutage, Reason = constants.ONE_UNIT, constants.OnOutage, constants.Reason
local ceil, floor, max, min = math.ceil, math.floor, math.max, math.min
local RETRY_INTERVAL_US = constants.OUTAGE_RETRY_US
local SCALE = allowance_fractions.SCALE

local allowance = {}
local restricted_rate = setmetatable({}, { __index = rate })
local restricted_rolling = setmetatable({}, { __index = rolling })
local restricted_concurrent = setmetatable({}, { __index = concurrent })

-- Returns ceil(amount / fraction), where fraction is the batch's part of a rate.
local function scale_amount(limit, amount)
  local parameters = limit.context.allowance
  return parameters.divisor and amount * parameters.divisor
    or ceil(amount * SCALE / (SCALE - parameters.withheld_fraction))
end

function restricted_rate.check_backlog(limit, amount, preceding_amount, size, call)
  return rate.check_backlog(
    limit, scale_amount(limit, amount), scale_amount(limit, preceding_amount), size, call)
end

function restricted_rate.count_available(limit, amount)
  return rate.count_available(limit, scale_amount(limit, amount))
end

function restricted_rate.add_amount(limit, amount, call)
  rate.add_amount(limit, call.is_admitted and scale_amount(limit, amount) or amount, call)
end

function restricted_rate.get_usage(limit)
  local usage = rate.get_usage(limit)
  usage.withheld = floor(limit.size * (limit.context.allowance.withheld_fraction or 0) / SCALE)
  return usage
end

-- Returns `room` / `divisor`, rounded down to an amount that calls can use.
local function divide_room(limit, room, divisor)
  local step = limit.measure == "calls" and ONE_UNIT or 1
  return floor(room / divisor / step) * step
end

-- Returns the part of `size` that is left to the replicas on the other side of the partition.
local function compute_withheld(limit, size)
  local parameters, room = limit.context.allowance, max(size - limit.kind.get_baseline(limit), 0)
  if parameters.divisor then
    return room - divide_room(limit, room, parameters.divisor)
  end
  local total = 0
  for _, divisor in ipairs(parameters.unreachable_divisors) do
    total = total + divide_room(limit, room, divisor)
  end
  return min(total, divide_room(limit, room, 2))
end

local function add_withheld(limit, usage)
  if not limit.context.is_disconnected then
    usage.withheld = min(compute_withheld(limit, limit.size), max(limit.size - usage.used, 0))
  end
  return usage
end

restricted_rolling.open_baseline = baselines.open_rolling
restricted_rolling.get_baseline = baselines.get_rolling

function restricted_rolling.check_limit(limit, amount, size)
  local wait_us, reason = rolling.check_limit(limit, amount, size)
  if wait_us then
    return wait_us, reason
  end
  wait_us = rolling.check_limit(limit, amount, size - compute_withheld(limit, size))
  if wait_us then
    return min(wait_us, RETRY_INTERVAL_US), Reason.OUTAGE, true
  end
end

function restricted_rolling.check_backlog(limit, amount, preceding_amount, size)
  local allowed_size = size - compute_withheld(limit, size)
  return rolling.check_backlog(limit, amount, preceding_amount,
    allowed_size >= amount and allowed_size or size)
end

function restricted_rolling.count_available(limit, amount, size)
  return rolling.count_available(limit, amount, size - compute_withheld(limit, size))
end

function restricted_rolling.get_usage(limit)
  return add_withheld(limit, rolling.get_usage(limit))
end

restricted_concurrent.open_baseline = baselines.open_concurrent
restricted_concurrent.get_baseline = baselines.get_concurrent
restricted_concurrent.release_slot = baselines.release_slot

function restricted_concurrent.check_limit(limit, amount, size)
  local used, _, unlisted = concurrent.get_totals(limit)
  -- A disconnected replica's allowance is at least one call, as long as that call fits the limit.
  local is_first_call = limit.context.is_disconnected and used == unlisted
  if used + amount > size then
    return concurrent.check_limit(limit, amount, size)
  elseif not is_first_call and used + amount > size - compute_withheld(limit, size) then
    return RETRY_INTERVAL_US, Reason.OUTAGE
  end
end

function restricted_concurrent.get_usage(limit)
  return add_withheld(limit, concurrent.get_usage(limit))
end

local RESTRICTED_KINDS =
  { [rate] = restricted_rate, [rolling] = restricted_rolling, [concurrent] = restricted_concurrent }

local function restrict_limit(limit)
  if not limit.snapshot.is_exempt then
    limit.kind = RESTRICTED_KINDS[limit.kind]
    if limit.kind.open_baseline then
      limit.kind.open_baseline(limit)
    end
  end
end

local function restrict_account(account)
  local provider = account.provider
  account.skips_limits = provider.on_outage == OnOutage.ALLOW
  if provider.on_outage == OnOutage.DENY or account.context.outage.log_full then
    account.forced_denial = accounts.build_denial(provider, nil, RETRY_INTERVAL_US, Reason.OUTAGE)
  end
end

-- Restricts a batch by `context.allowance`. On a disconnected replica that is `AllowanceParameters`
-- (src/store/protocol/input.rs), and in Redis it comes from `membership.decode_partition`.
function allowance.restrict_batch(context)
  local parameters = context.allowance
  if context.is_disconnected then
    context.upstream_weight, context.restrict_account = parameters.replica_count, restrict_account
  else
    parameters.withheld_fraction =
      allowance_fractions.sum_fractions(parameters.unreachable_divisors)
  end
  for kind in pairs(RESTRICTED_KINDS) do
    context.restrictions[kind] = restrict_limit
  end
  context.polling_reason = Reason.OUTAGE
end

return allowance
