-- Tests each limit kind, alone and under an allowance. Amounts are thousandths.
local limit_sets = require("rules/limit_sets")
local INFINITY = require("runtime/constants").INFINITY

local tests = {}

local function build_snapshot(kind, size, fields)
  fields.kind, fields.configured_size = "rules/limits/" .. kind, size
  fields.measure, fields.expires_at_s = fields.measure or "calls", 0
  fields.scope, fields.name, fields.key, fields.field = "provider:p", "limit", "key", "field"
  return fields
end

local function open_limit(snapshot, now_us, allowance)
  local context = create_context(now_us)
  if allowance then
    context.allowance, context.is_disconnected = allowance, allowance.replica_count ~= nil
    require("replication/allowance").restrict_batch(context)
  end
  return limit_sets.open_limit(context, snapshot)
end

local function check_limit(limit, amount, call)
  return { limit.kind.check_limit(limit, amount, limit.size, call or {}) }
end

-- Charges `amount` in a batch of its own. The default `call` is one admitted call.
local function charge_limit(snapshot, now_us, amount, call)
  local limit = open_limit(snapshot, now_us)
  limit.kind.add_amount(limit, amount, call or { count = 1, is_admitted = true })
  flush_context(limit.context)
end

local function get_stored_row()
  return redis.call("HGET", "key", "field")
end

function tests.calendar_grants_the_last_unit_and_then_waits_for_the_window_end()
  local snapshot = build_snapshot("calendar", 5000, { ends_at_us = 60e6 })
  charge_limit(snapshot, 1e6, 3000, { count = 3 })
  assert_equal(get_stored_row(), "[3,3000]")
  local limit = open_limit(snapshot, 10e6)
  assert_equal(limit.kind.count_available(limit, 1000, limit.size), 2)
  assert_equal(check_limit(limit, 2000), {})
  assert_equal(check_limit(limit, 2001), { 50e6, "quota" })
  assert_equal(check_limit(limit, 5001), { INFINITY, "too_large" })
end

function tests.calendar_balance_never_resets()
  local snapshot = build_snapshot("calendar", 100, { measure = "cost_micros" })
  charge_limit(snapshot, 0, 100)
  assert_equal(check_limit(open_limit(snapshot, 1e12), 1), { INFINITY, "budget" })
end

function tests.calendar_adopts_only_a_lower_remaining_quota()
  local window = { starts_at_us = 0, ends_at_us = 60e6, window_us = 60e6 }
  local limit = open_limit(build_snapshot("calendar", 5000, window), 0)
  limit.kind.apply_remaining(limit, 2000)
  limit.kind.apply_remaining(limit, 4000)
  assert_equal(limit.kind.get_usage(limit), { used = 3000, unattributed = 3000, reset_at_us = 60e6 })
end

function tests.calendar_estimates_a_duration_in_whole_windows()
  local snapshot = build_snapshot("calendar", 5000, { ends_at_us = 60e6, window_us = 60e6 })
  local limit = open_limit(snapshot, 10e6)
  assert_equal(limit.kind.estimate_duration(limit, 1000, 5000, limit.size), 0)
  assert_equal(limit.kind.estimate_duration(limit, 1000, 11000, limit.size), 110e6)
end

function tests.rate_carries_the_drained_fraction_between_batches()
  local snapshot = build_snapshot("rate", 3000, { window_us = 1e6, burst = 1000 })
  charge_limit(snapshot, 1e6, 1000)
  assert_equal(get_stored_row(), "[1,1000000,1000]")
  assert_equal(check_limit(open_limit(snapshot, 1e6), 1000), { 333334, "throttled" })
  assert_equal(check_limit(open_limit(snapshot, 1333333), 1000), { 1, "throttled" })
  assert_equal(check_limit(open_limit(snapshot, 1333334), 1000), {})
end

function tests.rate_rejects_more_than_its_burst_unless_the_burst_is_one()
  local limit = open_limit(build_snapshot("rate", 10000, { window_us = 1e6, burst = 4000 }), 1)
  assert_equal(limit.kind.count_available(limit, 1000), 4)
  assert_equal(check_limit(limit, 4001), { INFINITY, "too_large" })
  limit = open_limit(build_snapshot("rate", 10000, { window_us = 1e6, burst = 1000 }), 1)
  assert_equal(check_limit(limit, 10000), {})
  assert_equal(check_limit(limit, 10001), { INFINITY, "too_large" })
end

function tests.rate_delays_a_call_by_the_preceding_amount()
  local snapshot = build_snapshot("rate", 10000, { window_us = 1e6, burst = 1000 })
  charge_limit(snapshot, 1e6, 1000)
  local limit = open_limit(snapshot, 1.1e6)
  assert_equal(limit.kind.check_backlog(limit, 1000, 3000, limit.size, {}), 300000)
  assert_equal(limit.kind.check_backlog(limit, 1000, 0, limit.size, {}), nil)
end

function tests.rate_credits_only_a_waiter_with_up_to_5_ms_of_lateness()
  local snapshot = build_snapshot("rate", 10000, { window_us = 1e6, burst = 1000 })
  for _, case in ipairs({ { 3000, {}, 97000 }, { 9000, {}, 95000 }, { 3000, false, 100000 } }) do
    redis.call("FLUSHALL")
    charge_limit(snapshot, 1e6, 1000)
    charge_limit(snapshot, 1.1e6 + case[1], 1000, { is_admitted = true, waiter = case[2] })
    assert_equal(check_limit(open_limit(snapshot, 1.1e6 + case[1]), 1000), { case[3], "throttled" })
  end
end

function tests.rate_ignores_the_scheduled_slots_of_a_version_1_row()
  local snapshot = build_snapshot("rate", 1000, { window_us = 1e6, burst = 1000 })
  redis.call("HSET", "key", "field", "[9,1000000,1000,900000]")
  assert_equal(check_limit(open_limit(snapshot, 1.25e6), 1000), { 750000, "throttled" })
  charge_limit(snapshot, 2e6, 1000)
  assert_equal(get_stored_row(), "[10,2000000,1000]")
end

function tests.rolling_delays_a_call_by_a_window_for_each_full_preceding_one()
  local snapshot = build_snapshot("rolling", 3000, { window_us = 50e6 })
  charge_limit(snapshot, 110e6, 1000)
  local limit = open_limit(snapshot, 120e6)
  for preceding_amount, wait_us in pairs({ [1000] = false, [2000] = 40e6, [3000] = 50e6, [5000] = 90e6 }) do
    assert_equal(limit.kind.check_backlog(limit, 1000, preceding_amount, limit.size) or false, wait_us)
  end
end

function tests.rate_refunds_only_an_undelivered_grant()
  local snapshot = build_snapshot("rate", 1000, { window_us = 1e6, burst = 1000 })
  charge_limit(snapshot, 1e6, 1000)
  charge_limit(snapshot, 1.25e6, -1000, { occurred_at_us = 1e6 })
  assert_equal(check_limit(open_limit(snapshot, 1.25e6), 1000), { 750000, "throttled" })
  charge_limit(snapshot, 1.25e6, -1000, { occurred_at_us = 1e6, is_undelivered = true })
  assert_equal(check_limit(open_limit(snapshot, 1.25e6), 1000), {})
end

function tests.rolling_frees_a_slice_one_window_after_its_last_call()
  local snapshot = build_snapshot("rolling", 3000, { window_us = 50e6 })
  charge_limit(snapshot, 110e6, 1000)
  charge_limit(snapshot, 110.5e6, 1000)
  charge_limit(snapshot, 130e6, 1000)
  assert_equal(get_stored_row(), "[3,130000000,0,3000,0,0,110500000,2000,130000000,1000]")
  assert_equal(check_limit(open_limit(snapshot, 140e6), 1000), { 20.5e6, "throttled" })
  assert_equal(check_limit(open_limit(snapshot, 160.5e6), 1000), {})
  assert_equal(check_limit(open_limit(snapshot, 140e6), 3001), { INFINITY, "too_large" })
end

function tests.rolling_also_enforces_the_two_window_estimate()
  local snapshot = build_snapshot("rolling", 4000, { window_us = 50e6 })
  charge_limit(snapshot, 100e6, 4000)
  -- The slice has expired, but floor(4 * 45 / 50) = 3 calls of the previous window still count.
  local limit = open_limit(snapshot, 155e6)
  assert_equal(limit.kind.get_usage(limit), { used = 3000, unattributed = 0, reset_at_us = 187500001 })
  assert_equal(check_limit(limit, 2000), { 7500001, "throttled" })
end

function tests.rolling_inserts_a_late_record_in_time_order()
  local snapshot = build_snapshot("rolling", 9000, { window_us = 50e6 })
  charge_limit(snapshot, 110e6, 1000)
  charge_limit(snapshot, 120e6, 2000, { occurred_at_us = 90e6 })
  assert_equal(get_stored_row(), "[2,120000000,2000,1000,0,0,90000000,2000,110000000,1000]")
end

function tests.concurrent_frees_a_slot_at_its_record_or_the_end_of_its_lease()
  local snapshot = build_snapshot("concurrent", 2000, {})
  charge_limit(snapshot, 1e6, 1000, { permit_id = "a", occurred_at_us = 1e6, lease_us = 30e6 })
  charge_limit(snapshot, 2e6, 1000, { permit_id = "b", occurred_at_us = 2e6, lease_us = 10e6 })
  assert_equal(check_limit(open_limit(snapshot, 12e6), 1000), {})
  local limit = open_limit(snapshot, 5e6)
  assert_equal(check_limit(limit, 1000), { 7e6, "concurrency" })
  assert_equal(check_limit(limit, 2000), { 26e6, "concurrency" })
  limit.kind.release_slot(limit, "a", {})
  limit.kind.release_slot(limit, "a", {})
  assert_equal(limit.kind.get_usage(limit), { used = 1000 })
  assert_equal(check_limit(limit, 2000), { 7e6, "concurrency" })
end

function tests.concurrent_sums_the_units_of_its_slots()
  local snapshot = build_snapshot("concurrent", 5000, { measure = "units" })
  charge_limit(snapshot, 0, 3500, { permit_id = "a", occurred_at_us = 0, lease_us = 30e6 })
  local limit = open_limit(snapshot, 1e6)
  assert_equal(check_limit(limit, 1500), {})
  assert_equal(check_limit(limit, 1501), { 29e6, "concurrency" })
end

local function add_slot(snapshot, now_us, permit_id, amount, lease_us)
  charge_limit(snapshot, now_us, amount,
    { permit_id = permit_id, occurred_at_us = now_us, lease_us = lease_us })
end

-- Returns the used amount at `now_us`, and saves the row if that has changed it.
local function get_used(snapshot, now_us)
  local limit = open_limit(snapshot, now_us)
  flush_context(limit.context)
  return limit.kind.get_usage(limit).used
end

function tests.concurrent_total_follows_a_clock_that_moves_in_both_directions()
  local snapshot = build_snapshot("concurrent", 9000, { measure = "units" })
  add_slot(snapshot, 0, "a", 1500, 10e6)
  add_slot(snapshot, 0, "b", 2000, 20e6)
  for _, case in ipairs({ { 10e6, 2000 }, { 9e6, 3500 }, { 20e6, 0 }, { 19e6, 2000 } }) do
    assert_equal(get_used(snapshot, case[1]), case[2])
  end
end

function tests.concurrent_counts_a_version_1_set_which_has_no_row()
  redis.call("ZADD", "key", "30000000", "a 2500")
  local snapshot = build_snapshot("concurrent", 9000, { measure = "units" })
  assert_equal(get_used(snapshot, 1e6), 2500)
  charge_limit(snapshot, 2e6, 0, { permit_id = "a", estimate = { units = 2500 } })
  assert_equal({ get_used(snapshot, 3e6), redis.call("EXISTS", "key") }, { 0, 0 })
end

function tests.concurrent_keeps_the_slots_of_a_lost_set_until_their_records_or_their_last_end()
  local snapshot = build_snapshot("concurrent", 3000, {})
  local function release_slot(permit_id, granted_at_us, lease_ms)
    local estimate = { granted_at_us = granted_at_us, ttl_ms = lease_ms + 900e3 }
    charge_limit(snapshot, 6e6, 0, { permit_id = permit_id, estimate = estimate })
    return get_used(snapshot, 6e6)
  end
  add_slot(snapshot, 0, "expired", 1000, 1e6)
  add_slot(snapshot, 2e6, "a", 1000, 10e6)
  add_slot(snapshot, 2e6, "b", 1000, 20e6)
  redis.call("DEL", "key")
  add_slot(snapshot, 5e6, "c", 1000, 60e6)
  assert_equal(check_limit(open_limit(snapshot, 6e6), 1000), { 16e6, "concurrency" })
  assert_equal(release_slot("expired", 0, 1e3), 3000)
  assert_equal(release_slot("a", 2e6, 10e3), 2000)
  assert_equal({ get_used(snapshot, 22e6 - 1), get_used(snapshot, 22e6) }, { 2000, 1000 })
end

function tests.concurrent_reads_few_of_many_open_slots()
  local snapshot = build_snapshot("concurrent", 5e6, { measure = "units" })
  for index = 1, 5000 do
    redis.call("ZADD", "key", 10e6 + index, index .. " 1000")
  end
  assert_equal(get_used(snapshot, 1e6), 5e6)
  local initial_count = redis.returned_member_count
  assert_equal(check_limit(open_limit(snapshot, 2e6), 3000), { 8e6 + 3, "concurrency" })
  assert_equal(redis.returned_member_count - initial_count, 1 + 1 + 4)
end

function tests.allowance_of_all_but_one_replica_is_what_redis_withholds()
  local snapshot = build_snapshot("rolling", 1000e3, { window_us = 50e6 })
  charge_limit(snapshot, 100e6, 520e3)
  for replica_count = 2, 12 do
    local compute_divisor = require("replication/allowance_fractions").compute_divisor
    local divisor, divisors = compute_divisor(replica_count, {}), {}
    for index = 1, replica_count - 1 do
      divisors[index] = divisor
    end
    local disconnected = open_limit(snapshot, 101e6,
      { replica_count = replica_count, divisor = divisor })
    local online = open_limit(snapshot, 101e6, { partition_id = 1, unreachable_divisors = divisors })
    local total = #divisors * disconnected.kind.count_available(disconnected, 1000, 1000e3)
    assert_equal(total, #divisors * math.floor(240 / #divisors))
    assert_equal(online.kind.get_usage(online).withheld, total * 1000)
    assert_equal(online.kind.count_available(online, 1000, 1000e3), 480 - total)
  end
end

function tests.allowance_gives_a_disconnected_replica_its_part()
  local allowance = { replica_count = 2, divisor = 2 }
  local snapshot = build_snapshot("rate", 1000, { window_us = 1e6, burst = 1000 })
  local limit = open_limit(snapshot, 1, allowance)
  limit.kind.add_amount(limit, 1000, { is_admitted = true })
  assert_equal(check_limit(limit, 1000), { 2e6, "throttled" })
end

function tests.interface_rejects_a_capability_without_its_function()
  local kind = {}
  for name, value in pairs(require("rules/limits/rate")) do
    kind[name] = value
  end
  kind.holds_slots = true
  local _, message = pcall(require("rules/limits/interface"), kind)
  assert(message:find("`holds_slots` to whether it defines `release_slot`"), message)
end

return tests
