-- Applies a provider's price list to the billed units of its price period.
--
-- A charge or a refund is F(after) - F(before), where F is the period's total cost rounded down.
-- The differences add up to F, so rounding errors never accumulate.
local ledger = require("rules/ledger")
local add_to_columns = require("runtime/row_cache").add_to_columns
local multiply_divide = require("runtime/integer_math").multiply_divide
local MAX_TOTAL, BILLED_UNITS = require("runtime/constants").MAX_TOTAL, ledger.COUNTER_USED

local pricing = {}

-- Returns F(billed_units). `tiers` alternates each tier's end and its price per `divisor`.
local function compute_total_cost(price, billed_units)
  local tiers, divisor = price.tiers, price.divisor
  if billed_units < 0 then
    -- A refund can reach a counter that lacks its grant, as after a change of the price period.
    return -multiply_divide(-billed_units, tiers[2], divisor)
  end
  local cost_micros, remainder, tier_start = 0, 0, 0
  for index = 1, #tiers, 2 do
    local tier_end = tiers[index]
    local units = (billed_units < tier_end and billed_units or tier_end) - tier_start
    local tier_cost, tier_remainder = multiply_divide(units, tiers[index + 1], divisor)
    cost_micros, remainder = cost_micros + tier_cost, remainder + tier_remainder
    if remainder >= divisor then
      cost_micros, remainder = cost_micros + 1, remainder - divisor
    end
    if billed_units <= tier_end then
      break
    end
    tier_start = tier_end
  end
  return cost_micros
end
pricing.compute_total_cost = compute_total_cost

-- The state caches one value of F, because each call of a group starts where the previous ended.
local function open_state(context, price)
  local row = ledger.get_counter_row(context, price)
  context.prices[price] = { row = row, cached_units = nil, cached_cost = nil }
  return context.prices[price]
end

function pricing.get_billed_units(context, price)
  return (context.prices[price] or open_state(context, price)).row[BILLED_UNITS]
end

-- Returns the cost of `units` after a further `earlier_units`, or math.huge if a total would
-- overflow. Negative units give a refund. Here and below, a nil `price` means a free provider.
function pricing.quote_cost(context, price, units, earlier_units)
  if not price or units == 0 then
    return 0
  end
  local state = context.prices[price] or open_state(context, price)
  local before = state.row[BILLED_UNITS] + (earlier_units or 0)
  local cost_before = state.cached_units == before and state.cached_cost
    or compute_total_cost(price, before)
  local cost_after = compute_total_cost(price, before + units)
  if units > 0 and (before + units > MAX_TOTAL or cost_after > MAX_TOTAL) then
    return math.huge
  end
  state.cached_units, state.cached_cost = before + units, cost_after
  return cost_after - cost_before
end

-- Returns the cost of `units`, which may be negative, at the highest price of any tier.
function pricing.quote_max_cost(price, units)
  local max_price = 0
  for index = 2, #price.tiers, 2 do
    max_price = math.max(max_price, price.tiers[index])
  end
  local cost_micros, remainder = multiply_divide(math.abs(units), max_price, price.divisor)
  return units < 0 and -cost_micros or cost_micros + (remainder > 0 and 1 or 0)
end

-- Returns the units left in the tier that applies after a further `earlier_units`, and its price.
function pricing.find_tier(context, price, earlier_units)
  local billed_units = price and pricing.get_billed_units(context, price) + earlier_units
  for index = 1, price and #price.tiers or 0, 2 do
    if billed_units < price.tiers[index] then
      return price.tiers[index] - billed_units, price.tiers[index + 1]
    end
  end
  return MAX_TOTAL
end

-- Returns how many of the next `count` calls with the units of `call` cost exactly what it did.
function pricing.count_at_same_price(context, price, call, count)
  local units = call.units
  if not price or units == 0 then
    return count
  end
  local units_left, tier_price = pricing.find_tier(context, price, 0)
  local cost_micros, remainder = multiply_divide(units, tier_price, price.divisor)
  count = math.min(count, math.floor(units_left / units))
  local is_same = remainder == 0 and cost_micros == call.cost_micros
    and pricing.get_billed_units(context, price) >= 0
  return is_same and pricing.quote_cost(context, price, count * units) < math.huge and count or 0
end

function pricing.add_billed_units(context, price, call_count, units)
  if price and units ~= 0 then
    local state = context.prices[price] or open_state(context, price)
    add_to_columns(state.row, call_count, BILLED_UNITS, units)
  end
end

function pricing.get_version(price)
  return price and price.version or 0
end

return pricing
