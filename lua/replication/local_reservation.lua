-- Limits a disconnected replica to its reservation of each quota and budget.
--
-- `context.outage.reservation` is a `Reservation` (src/store/protocol/input.rs), or nil if the
-- replica has only the cold-start allowance. Each limit has a further row on the mirror, which
-- lasts until the replica takes a new reservation.
local accounts = require("rules/accounts")
local calendar = require("rules/limits/calendar")
local constants = require("runtime/constants")
local keys = require("runtime/keys")
local pricing = require("rules/pricing")
local row_cache = require("runtime/row_cache")
local steps = require("replication/reservation_steps")
local max, min = math.max, math.min

-- What the replica has used of its reservation, and the limit's usage before it began to.
local SPENT, INITIAL_USED = 2, 3
local COLD_START_FRACTION = constants.FRACTION_SCALE / 100

local local_calendar = setmetatable({}, { __index = calendar })

-- Redis may have raised this replica's fraction when a limit had no room for it, or a record may
-- have exceeded its estimate. So the reservation is at most what the other holders leave.
local function compute_reservation(limit, size)
  local context, reservation = limit.context, limit.reservation
  if not reservation then
    return steps.compute_amount(limit, limit.size, COLD_START_FRACTION)
  elseif context.now_us >= reservation.expires_at_us then
    return 0
  end
  local base = steps.get_base(limit, constants.INFINITY)
  local unclaimed = size - limit.usage_row[INITIAL_USED] - limit.other_holdings
  return min(steps.compute_amount(limit, base, reservation.fraction), unclaimed)
end

function local_calendar.get_remaining(limit, size)
  local unspent = compute_reservation(limit, size) - limit.usage_row[SPENT]
  return min(unspent, calendar.get_remaining(limit, size))
end

-- Returns what `call` takes from the reservation. The other replicas may have used up the price
-- tier that the mirror shows, so a budget counts a tiered call at its highest price.
local function compute_charge(limit, amount, call, account)
  if limit.measure == "cost_micros" and account and account.parts and call.parts then
    local total = 0
    for position, part in ipairs(account.parts) do
      local amounts = call.parts[position]
      if not limit.amount_field or limit.snapshot.scope == part.sku.scope then
        total = total + compute_charge(limit, amounts.cost_micros, amounts, part)
      end
    end
    return total
  end
  local price = limit.measure == "cost_micros" and account and account.price
  return price and price.tiers[3] and max(amount, pricing.quote_max_cost(price, call.units))
    or amount
end

function local_calendar.check_limit(limit, amount, size, call, account)
  local charge = compute_charge(limit, amount, call, account)
  if charge == 0 then
    return nil
  end
  local wait_us, reason = calendar.check_limit(limit, amount, size)
  -- The cold-start allowance is at least one call.
  local is_first_call = not limit.reservation and limit.usage_row[SPENT] <= 0
  if wait_us or is_first_call or charge <= local_calendar.get_remaining(limit, size) then
    return wait_us, reason
  end
  return min(calendar.get_reset_wait(limit), constants.OUTAGE_RETRY_US), constants.Reason.OUTAGE
end

function local_calendar.count_available(limit, amount, size, call, account)
  local charge = compute_charge(limit, amount, call, account)
  return charge > 0 and math.floor(local_calendar.get_remaining(limit, size) / charge) or math.huge
end

-- Another writer's grant has not used this reservation, so its refund does not return to it.
function local_calendar.add_amount(limit, amount, call, account)
  calendar.add_amount(limit, amount, call, account)
  local charge = compute_charge(limit, amount, call, account)
  local is_own = charge > 0 and not call.is_replayed or call.writer_id == limit.context.writer_id
  row_cache.add_to_columns(limit.usage_row, 1, SPENT, is_own and charge or 0)
end

function local_calendar.get_usage(limit)
  local usage, outage = calendar.get_usage(limit), limit.context.outage
  usage.reservations = {}
  if limit.reservation then
    usage.reservations[1] =
      { outage.replica_id, max(local_calendar.get_remaining(limit, limit.size), 0) }
    for index, holder in ipairs(outage.reservation.other_holders) do
      usage.reservations[index + 1] = { holder.id, steps.compute_holding(limit, holder, 0) }
    end
  end
  return usage
end

local function restrict_limit(limit)
  local context, snapshot = limit.context, limit.snapshot
  if snapshot.is_exempt then
    return
  end
  local field = snapshot.key .. " " .. snapshot.field
  local row = row_cache.get_row(context.rows, keys.OUTAGE_USAGE, field, 0, INITIAL_USED)
  if row[1] == 0 then
    row[INITIAL_USED] = calendar.get_usage(limit).used
  end
  if context.has_edited_policy and (limit.added_usage or 0) > 0
    and not context.is_unreserved[snapshot.field] then
    -- The usage that another window or a new member has brought may be this replica's own.
    row_cache.add_to_columns(row, 1, SPENT, limit.added_usage)
  end
  limit.kind, limit.usage_row, limit.other_holdings = local_calendar, row, 0
  limit.max_size = snapshot.configured_size
  limit.recall_column, limit.checks_free_calls = steps.open_row(limit.row), true
  local reservation = not context.is_unreserved[snapshot.field] and context.outage.reservation
  limit.reservation = reservation
  for _, holder in ipairs(reservation and reservation.other_holders or {}) do
    limit.other_holdings = limit.other_holdings + steps.compute_holding(limit, holder, 0)
  end
end

-- Redis may have refunded a `grant` that this replica repeats, and given its capacity to another
-- call. So another writer's grant takes from the reservation, once. Returns a denial if it does not
-- fit, or cannot be logged. A lone replica has seen every refund.
local function reserve_repetition(account, request, grant, id)
  local context = account.context
  local row = row_cache.get_row(context.rows, keys.OUTAGE_USAGE, "repeated " .. id, 0, 1)
  if context.allowance.replica_count <= 1 then
    return nil
  elseif account.forced_denial or grant.writer_id == context.writer_id or row[1] > 0 then
    return account.forced_denial
  end
  local call, charges =
    { calls = constants.ONE_UNIT, units = request.units, usages = request.usages }, {}
  accounts.quote_call(account, call)
  for _, limit in ipairs(account.limits) do
    local amount = call[limit.amount_field] or call[limit.measure]
    local charge = limit.usage_row and compute_charge(limit, amount, call, account) or 0
    if charge > 0 and charge > compute_reservation(limit, limit.size) - limit.usage_row[SPENT] then
      return accounts.build_denial(
        account.provider, limit, constants.OUTAGE_RETRY_US, constants.Reason.OUTAGE)
    end
    charges[limit] = charge > 0 and charge or nil
  end
  row_cache.add_to_columns(row, 1)
  for limit, charge in pairs(charges) do
    row_cache.add_to_columns(limit.usage_row, 1, SPENT, charge)
  end
end

-- Returns whether the counters have changed since the first batch that used this reservation.
local function has_edited_policy(context)
  local row = row_cache.get_row(context.rows, keys.OUTAGE_USAGE, "policy", 0, 2)
  if row[1] == 0 then
    row_cache.set_columns(row, 1, 2, context.policy_version)
  end
  return row[2] ~= context.policy_version
end

return function(context)
  context.has_edited_policy = has_edited_policy(context)
  context.reserve_repetition = reserve_repetition
  context.is_unreserved = {}
  for _, field in ipairs(context.outage.unreserved_fields) do
    context.is_unreserved[field] = true
  end
  context.restrictions[calendar] = restrict_limit
end
