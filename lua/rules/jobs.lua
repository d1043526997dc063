-- Keeps each job's totals in one hash, which expires some weeks after the job's last call.
--
-- The hash has a counter for the job's budget, a row of its activity, and a row of totals for each
-- provider and consumer. `account.job` is a `JobSnapshot` (src/store/protocol/policy_snapshot.rs).
local constants = require("runtime/constants")
local keys = require("runtime/keys")
local ledger = require("rules/ledger")
local row_cache = require("runtime/row_cache")
local Job, JobColumn = constants.Job, constants.JobColumn
local add_to_columns, floor, max = row_cache.add_to_columns, math.floor, math.max

-- The columns of the activity row. BUDGET is one more than the last grant's budget, or 0 for none.
local VERSION, FIRST_CALL_AT, LAST_CALL_AT, BUDGET, ACTIVE_DAY = 1, 2, 3, 4, 5
local DAY_US = 86400e6

local jobs = {}

-- Returns the activity row of the hash `key`, whose expiry the first write of each day postpones.
local function get_activity_row(context, job, key)
  local expires_at_s = job.limit.expires_at_s
  local row = row_cache.get_row(context.rows, key, Job.ACTIVITY_FIELD, expires_at_s, ACTIVE_DAY)
  if row[ACTIVE_DAY] < floor(context.now_us / DAY_US) then
    row_cache.postpone_expiry(context.rows, key, expires_at_s)
  end
  return row
end

-- The version of this row is the number of jobs that have been active in the UTC day.
local function get_count_row(context, job)
  return row_cache.get_summed_row(context.rows, job.totals_key, "jobs", job.totals_expires_at_s,
    constants.TOTALS_WIDTH)
end

function jobs.open_job(account, job)
  account.job, account.job_activity = job, get_activity_row(account.context, job, job.limit.key)
end

-- Returns the snapshot of the budget that the job's last grant had, in a list that may be empty.
function jobs.list_budgets(context, job)
  local budget = get_activity_row(context, job, job.limit.key)[BUDGET]
  local snapshot = { configured_size = budget - 1, is_exempt = false }
  return { budget > 0 and setmetatable(snapshot, { __index = job.limit }) or nil }
end

-- Returns whether the account's job is new, and the day has no room for it.
function jobs.exceeds_daily_limit(account)
  local job = account.job
  return account.job_activity[VERSION] == 0 and get_count_row(account.context, job)[VERSION]
    >= Job.MAX_DAILY_COUNT * (job.budget_micros and 2 or 1)
end

-- Returns the totals row of a call at `time_us`, and whether it is the job's own. Otherwise it is
-- shared by all jobs beyond the daily limit. A correction goes wherever its grant went.
local function open_totals_row(account, time_us, is_correction)
  local context, job, activity = account.context, account.job, account.job_activity
  local is_own
  if is_correction then
    is_own = activity[VERSION] > 0 and time_us >= activity[FIRST_CALL_AT]
  else
    is_own = not jobs.exceeds_daily_limit(account)
  end
  local key = is_own and job.limit.key or keys.JOB_PREFIX .. Job.OVERFLOW_NAME
  activity = is_own and activity or get_activity_row(context, job, key)
  local today = floor(context.now_us / DAY_US)
  if is_own and activity[ACTIVE_DAY] < today then
    add_to_columns(get_count_row(context, job), 1)
  end
  local first_us = activity[VERSION] > 0 and math.min(activity[FIRST_CALL_AT], time_us) or time_us
  row_cache.set_columns(activity, 1, FIRST_CALL_AT, first_us,
    LAST_CALL_AT, max(activity[LAST_CALL_AT], time_us),
    ACTIVE_DAY, max(activity[ACTIVE_DAY], today))
  local field = account.provider.name .. " " .. ledger.get_consumer_name(account)
  return row_cache.get_summed_row(context.rows, key, field, job.limit.expires_at_s, Job.WIDTH),
    is_own
end

-- Posts a `call` (see rules/accounts.lua) after the ledger has. Returns whether it counts toward
-- the job's budget.
function jobs.post_call(account, call)
  local time_us = call.occurred_at_us or account.context.now_us
  local row, is_own = open_totals_row(account, time_us, call.estimate ~= nil)
  local calls = account.is_extra and 0 or call.calls / constants.ONE_UNIT
  add_to_columns(row, call.count, JobColumn.CALLS, calls, JobColumn.UNITS, call.units)
  add_to_columns(row, 0, JobColumn.COST, call.cost_micros)
  local activity = account.job_activity
  if is_own and call.permit_id and not call.estimate and time_us >= activity[LAST_CALL_AT] then
    row_cache.set_columns(activity, 0, BUDGET, (account.job.budget_micros or -1) + 1)
  end
  return is_own
end

function jobs.count_throttled_call(account, time_us)
  add_to_columns(open_totals_row(account, time_us, true), 1, JobColumn.THROTTLED_CALLS, 1)
end

-- Adds `CacheCounts` (src/store/protocol/operation.rs).
function jobs.count_cache_results(account, counts)
  local row = open_totals_row(account, account.context.now_us, false)
  add_to_columns(row, 1,
    JobColumn.CACHE_HITS, counts.hit_count, JobColumn.CACHE_MISSES, counts.miss_count)
  local saved_micros = row[JobColumn.SAVED_COST] + counts.saved_micros
  row_cache.set_columns(row, 0, JobColumn.SAVED_COST, math.min(saved_micros, constants.MAX_TOTAL))
end

-- Returns the activity of two diverged copies of a job.
function jobs.merge_activity(row, other_row)
  row, other_row = row_cache.pad_row(row, ACTIVE_DAY), row_cache.pad_row(other_row, ACTIVE_DAY)
  local later = other_row[LAST_CALL_AT] > row[LAST_CALL_AT] and other_row or row
  return {
    max(row[VERSION], other_row[VERSION]), math.min(row[FIRST_CALL_AT], other_row[FIRST_CALL_AT]),
    later[LAST_CALL_AT], later[BUDGET], max(row[ACTIVE_DAY], other_row[ACTIVE_DAY]),
  }
end

return jobs
