-- Reports the limits of one scope, and the decision that one call to it would get.
--
-- Input:  provider_index for a provider, scope_index for a pool, a consumer or a job, or both for
--         a SKU; the call's consumer_index and units, and its cost_micros without a provider
-- Output: status
local accounts = require("rules/accounts")
local circuit_breaker = require("rules/circuit_breaker")
local constants = require("runtime/constants")
local ledger = require("rules/ledger")
local limit_sets = require("rules/limit_sets")
local routing = require("rules/routing")
local upstream_limits = require("rules/upstream_limits")
local usage_samples = require("rules/usage_samples")

local MINUTE_US, DAY_US = 60e6, 86400e6
local NO_PROVIDER = { name = "" }

local function describe_pause(context, provider)
  local cause, until_us, is_capped = circuit_breaker.get_pause(context, provider)
  local wait_us = circuit_breaker.check_provider(context, provider)
  if wait_us and not cause then
    cause, until_us = constants.PauseCause.EXHAUSTED, context.now_us + wait_us
  elseif cause == constants.PauseCause.PROBING
    and circuit_breaker.was_key_rejected(context, provider) then
    cause = constants.PauseCause.KEY_REJECTED
  end
  local has_end = cause and until_us > context.now_us and until_us < constants.INFINITY
  return cause and { cause = cause, until_us = has_end and until_us or nil, capped = is_capped }
end

-- An unused counter has no rate, so its row is not read.
local function get_samples(context, field, starts_at_us, used)
  return used ~= 0 and usage_samples.get_samples(context, field, starts_at_us) or nil
end

local function get_limit_samples(context, limit, used)
  local snapshot = limit.snapshot
  if limit.kind.is_cumulative and snapshot.window_us ~= MINUTE_US then
    return get_samples(context, snapshot.field, snapshot.starts_at_us or 0, used)
  end
end

local function get_call_samples(context, provider)
  return get_samples(context, provider.scope, context.now_us - context.now_us % DAY_US,
    ledger.get_day_totals(context, provider).calls)
end

local function describe_limit(context, limit)
  local usage = limit.kind.get_usage(limit)
  usage.size, usage.override_until_us = limit.size, limit.override_until_us
  usage.samples = get_limit_samples(context, limit, usage.used)
  return usage
end

local function add_provider_fields(context, provider, status)
  status.pause = describe_pause(context, provider)
  status.day_totals = ledger.get_day_totals(context, provider)
  status.has_consumer_overflow = ledger.has_consumer_overflow(context, provider)
  status.call_samples = get_call_samples(context, provider)
end

return function(context, request)
  local provider = context.providers[request.provider_index]
  local owner, consumer = context.scopes[request.scope_index] or provider,
    context.scopes[request.consumer_index]
  local status, limits = { now_us = context.now_us, limits = {} }, {}
  local snapshots = owner.limit and require("rules/jobs").list_budgets(context, owner)
  for _, snapshot in ipairs(snapshots or owner.limits or {}) do
    -- A provider's snapshot also lists the limits of its pools.
    if owner ~= provider or snapshot.scope == provider.scope then
      limits[#limits + 1] = limit_sets.open_limit(context, snapshot)
    end
  end

  local call =
    { calls = constants.ONE_UNIT, units = request.units, cost_micros = request.cost_micros }
  local account = { context = context, provider = NO_PROVIDER, consumer = consumer }
  if provider then
    account = accounts.open_account(context, provider, consumer)
    account = owner ~= provider and require("rules/skus").open_part(account, owner, 0) or account
    status.cost_micros = accounts.quote_call(account, call) < math.huge and call.cost_micros or nil
    status.denial = routing.check_account(account, call)
    status.upstream_limits = upstream_limits.list_limits(context, owner)
  else
    status.denial = accounts.check_limits(account, call, limits)
  end

  local is_denied = (status.denial or call.would_deny) and call.cost_micros < math.huge
  for index, limit in ipairs(limits) do
    status.limits[index] = describe_limit(context, limit)
    status.limits[index].denial =
      is_denied and accounts.check_limits(account, call, { limit }) or nil
  end
  if owner == provider then
    add_provider_fields(context, provider, status)
  end
  return { status = status }
end
