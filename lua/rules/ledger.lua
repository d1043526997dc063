-- Posts calls, units and cost per UTC day: by provider and consumer, and to the totals of each.
--
-- A part of a call (see rules/skus.lua) is also posted to its SKU's entry and totals.
local constants = require("runtime/constants")
local row_cache = require("runtime/row_cache")
local get_row, add_to_columns = row_cache.get_summed_row, row_cache.add_to_columns

local Column, MAX_TOTAL = constants.LedgerColumn, constants.MAX_TOTAL
local VERSION, CALLS, UNITS = Column.VERSION, Column.CALLS, Column.UNITS
local COST, BILLED_UNITS = Column.COST, Column.BILLED_UNITS
local UNCONFIRMED_CALLS, UNCONFIRMED_COST = Column.UNCONFIRMED_CALLS, Column.UNCONFIRMED_COST
local TOTALS_WIDTH, COUNTER_WIDTH = constants.TOTALS_WIDTH, constants.COUNTER_WIDTH
local COUNTER_USED, COUNTER_POLICY_VERSION = 2, 3

local ledger = { COUNTER_USED = COUNTER_USED, COUNTER_POLICY_VERSION = COUNTER_POLICY_VERSION }

local function get_totals_row(context, provider, field)
  return get_row(context.rows, provider.totals_key, field, provider.expires_at_s, TOTALS_WIDTH)
end

local function get_provider_row(context, provider)
  return get_totals_row(context, provider, provider.scope .. " " .. provider.local_date)
end

-- The version of this row is the number of consumers that have called in the UTC day.
local function get_consumer_count_row(context, provider)
  return get_totals_row(context, provider, "consumers")
end

local function get_consumer_row(context, provider, name)
  return get_totals_row(context, provider, "consumer:" .. name .. " " .. provider.utc_date)
end

-- Appends the further totals that a pool, or a consumer with its own time zone, needs.
local function open_further_rows(account, fields)
  for _, field in ipairs(fields or {}) do
    table.insert(account.ledger_rows, get_totals_row(account.context, account.provider, field))
  end
end

-- A provider's totals cover the part of the UTC day that lies in one of its local days.
local function open_rows(account)
  local context, provider, name = account.context, account.provider, account.consumer.name
  local consumer_row = get_consumer_row(context, provider, name)
  if consumer_row[VERSION] == 0 and not account.consumer.declared
    and get_consumer_count_row(context, provider)[VERSION] >= constants.MAX_DAILY_CONSUMERS then
    name = constants.OVERFLOW_CONSUMER
    consumer_row = get_consumer_row(context, provider, name)
  end
  account.ledger_name = name
  if account.sku then
    account.sku_entry = get_row(context.rows, account.sku.ledger_key,
      provider.local_date .. " " .. name .. " " .. account.sku.name,
      provider.expires_at_s, constants.LEDGER_WIDTH)
  end
  account.ledger_rows = {
    entry = get_row(context.rows, provider.ledger_key, provider.local_date .. " " .. name,
      provider.expires_at_s, constants.LEDGER_WIDTH),
    provider = get_provider_row(context, provider),
    consumer = consumer_row,
  }
  if provider.totals_fields or account.consumer.totals_fields then
    open_further_rows(account, provider.totals_fields)
    open_further_rows(account, account.consumer.totals_fields)
  end
  return account.ledger_rows
end

-- Returns the consumer under which the account's calls are posted.
function ledger.get_consumer_name(account)
  return (account.ledger_rows or open_rows(account)) and account.ledger_name
end

-- Returns whether any call of the provider's UTC day was posted to the overflow consumer.
function ledger.has_consumer_overflow(context, provider)
  return get_consumer_row(context, provider, constants.OVERFLOW_CONSUMER)[VERSION] > 0
end

-- Returns whether the account may have an unconfirmed call of `cost_micros`, whose
-- `refunded_units` no adjustment has subtracted already.
function ledger.has_unconfirmed_call(account, cost_micros, refunded_units)
  local rows = account.ledger_rows or open_rows(account)
  return (account.is_extra or rows.entry[UNCONFIRMED_CALLS] > 0)
    and rows.entry[UNCONFIRMED_COST] >= cost_micros
    and (refunded_units <= 0 or rows.provider[UNITS] >= refunded_units
      and rows.entry[UNITS] - math.min(rows.entry[Column.ADJUSTED_UNITS], 0) >= refunded_units)
end

-- Returns how many unconfirmed calls of `cost_micros` each the account may have.
function ledger.count_unconfirmed(account, cost_micros)
  local entry = (account.ledger_rows or open_rows(account)).entry
  return math.min(entry[UNCONFIRMED_CALLS],
    cost_micros > 0 and math.floor(entry[UNCONFIRMED_COST] / cost_micros) or math.huge)
end

-- Returns the cost of the account's entry, or of its SKU's part of that.
function ledger.get_cost(account)
  local rows = account.ledger_rows or open_rows(account)
  return (account.sku_entry or rows.entry)[COST]
end

function ledger.would_overflow(account, units, cost_micros)
  local rows = account.ledger_rows
  local totals = rows and rows.provider or get_provider_row(account.context, account.provider)
  return math.abs(totals[UNITS] + units) > MAX_TOTAL
    or math.abs(totals[COST] + cost_micros) > MAX_TOTAL
end

-- Returns whether a pool that `provider` has left may count a call at `time_us`. The provider has
-- left with a change of the policy version, which is at least the time of that change in seconds.
function ledger.may_have_former_pool(context, provider, time_us)
  return provider.has_other_pools
    and time_us <= context.policy_version * 1e6 + constants.MAX_CLOCK_JUMP_US
end

local function post_to_former_pools(account, call, time_us, calls, billed_units)
  local context, provider = account.context, account.provider
  local pools = require("rules/pool_members").find_former_pools(context, provider, time_us)
  for _, field in pairs(pools) do
    if field then
      add_to_columns(get_totals_row(context, provider, field), call.count,
        CALLS, calls, UNITS, call.units, COST, call.cost_micros, BILLED_UNITS, billed_units)
    end
  end
  if next(pools) then
    require("runtime/batch_context").invalidate_counters(context)
  end
end

-- Posts a `call` (see rules/accounts.lua).
function ledger.post_entry(account, call, billed_units)
  local rows, calls = account.ledger_rows or open_rows(account), call.calls / constants.ONE_UNIT
  if rows.consumer[VERSION] == 0 then
    add_to_columns(get_consumer_count_row(account.context, account.provider), 1)
  end
  if rows.provider[VERSION] == 0 then
    local provider = account.provider
    require("rules/zone_changes").save_zone(account.context, provider.name, provider.zone_id)
  end
  if account.sku then
    local provider, sku = account.provider, account.sku
    local field = sku.scope .. " " .. provider.local_date
    add_to_columns(get_totals_row(account.context, provider, field), call.count,
      CALLS, calls, UNITS, call.units, COST, call.cost_micros, BILLED_UNITS, billed_units)
    calls = account.is_extra and 0 or calls
    add_to_columns(account.sku_entry, call.count,
      CALLS, calls, UNITS, call.units, COST, call.cost_micros, BILLED_UNITS, billed_units)
    -- The provider's billed units are those that its own tiers count.
    billed_units = sku.price and 0 or billed_units
  end
  for _, row in pairs(rows) do
    add_to_columns(row, call.count,
      CALLS, calls, UNITS, call.units, COST, call.cost_micros, BILLED_UNITS, billed_units)
  end
  local time_us = call.occurred_at_us or call.is_admitted and account.context.now_us
  if time_us and ledger.may_have_former_pool(account.context, account.provider, time_us) then
    post_to_former_pools(account, call, time_us, calls, billed_units)
  end
  if account.context.postings then
    require("runtime/postings").add_call(account, call)
  end
end

-- Adds to one or two subtotal columns of the account's entries. For an extra part of a call,
-- `column1` must count calls.
local function add_to_entries(account, change_count, column1, amount1, column2, amount2)
  local entry = (account.ledger_rows or open_rows(account)).entry
  amount1 = account.is_extra and 0 or amount1
  add_to_columns(entry, change_count, column1, amount1, column2, amount2)
  if account.sku then
    add_to_columns(account.sku_entry, change_count, column1, amount1, column2, amount2)
  end
end

-- Adds part of the entry just posted to one or two subtotal columns, such as DEGRADED_CALLS.
function ledger.add_subtotals(account, column1, amount1, column2, amount2)
  add_to_entries(account, 0, column1, amount1, column2, amount2)
end

-- Confirms `count` calls of `cost_micros` in total, whose usage equals their estimates.
function ledger.confirm_calls(account, count, cost_micros)
  add_to_entries(account, count, UNCONFIRMED_CALLS, -count, UNCONFIRMED_COST, -cost_micros)
end

function ledger.count_matches(account, count, is_match)
  add_to_entries(account, count, is_match and Column.MATCHED_CALLS or Column.NO_MATCH_CALLS, count)
end

-- Returns the provider's totals for the UTC day of its snapshot.
function ledger.get_day_totals(context, provider)
  local row = get_provider_row(context, provider)
  local calls, units, cost_micros = row[CALLS], row[UNITS], row[COST]
  if provider.other_local_date then
    row = get_totals_row(context, provider, provider.scope .. " " .. provider.other_local_date)
    calls, units, cost_micros = calls + row[CALLS], units + row[UNITS], cost_micros + row[COST]
  end
  return { calls = calls, units = units, cost_micros = cost_micros }
end

-- Returns the row of a limit's or a price's counter. A window of whole days is rebuilt from the
-- totals after a batch with other counters, since this one may have missed calls. The second result
-- is then the change of its usage.
function ledger.get_counter_row(context, counter, used_width)
  local row = get_row(context.rows, counter.key, counter.field, counter.expires_at_s,
    COUNTER_WIDTH, used_width or COUNTER_POLICY_VERSION)
  if counter.day_count and row[COUNTER_POLICY_VERSION] ~= context.policy_version then
    local used = require("rules/counter_rebuild")(context, counter)
    -- A mirror's totals may be older than its counter.
    used = context.is_disconnected and math.max(used, row[COUNTER_USED]) or used
    local change = used - row[COUNTER_USED]
    row_cache.set_columns(row, 1,
      COUNTER_USED, used, COUNTER_POLICY_VERSION, context.policy_version)
    return row, change
  end
  return row
end

return ledger
