-- What the store knows about each permit: whether it has seen the grant, and whether it is settled.
--
-- A permit is identified by its UTC day, its writer, and a sequence number that counts from 1.
-- The functions take a table with `granted_at_us`, `writer_id` and `sequence`.
local constants = require("runtime/constants")
local format_date = require("runtime/date")
local keys = require("runtime/keys")
local row_cache = require("runtime/row_cache")
local floor, format = math.floor, string.format

-- The columns of a writer's row in the day's totals: the last sequence number of its permits, and
-- that of its logged records without a permit.
local LAST_PERMIT, LAST_RECORD = 2, 3
-- A chunk is a row of bitmap words. HAS_NOTES is 1 if any of its permits has a note.
local HAS_NOTES, FIRST_WORD, WORD_BITS, CHUNK_WORDS = 2, 3, 48, 10
local CHUNK_BITS = WORD_BITS * CHUNK_WORDS
-- A mirror reads a changed hash whole, so a hash covers only this many permits.
local HASH_BITS = 64 * CHUNK_BITS
-- The fields of the bitmaps begin with these. The second marks permits that a replica's log has
-- refunded or repeated.
local SETTLED, LOGGED = "s", "l"
local DAY_US = 86400e6
-- The value of each bit of a word, because `^` is slow.
local BIT_VALUES = {}
for index = 1, WORD_BITS do
  BIT_VALUES[index] = 2 ^ (index - 1)
end

local permits = {
  -- A note says how an open permit's charge differs from its claims. A `TWIN` is an earlier permit
  -- with the same request id, which bears the charge of both.
  Note =
    { UNITS = 2, COST = 3, HAS_OWN_COST = 4, TWIN_WRITER = 5, TWIN_SEQUENCE = 6, TWIN_TIME = 8 },
  -- How often a retry has received the permit, and how many unrefunded permits have it as their
  -- twin. replication/repeated_permits.lua explains the other columns.
  Repetition = { COUNT = 2, TWIN_COUNT = 3, STATE = 4, UNITS = 5, COST = 6 },
  -- The fields of both kinds of row begin with this.
  NOTE_PREFIX = "n",
}

local function open_writer(context, permit)
  local writer_id, time_us = permit.writer_id, permit.granted_at_us
  local writer = context.last_permit_writer
  if writer and writer.id == writer_id and time_us - time_us % DAY_US == writer.day_start_us then
    return writer
  end
  local day = floor(time_us / DAY_US)
  context.permit_writers = context.permit_writers or {}
  local writers_by_id = context.permit_writers[day] or {}
  writer = writers_by_id[writer_id]
  if not writer then
    local date, totals_expire_at_s = format_date(day), (day + 1 + context.history_days) * 86400
    writer = {
      id = writer_id, day_start_us = day * DAY_US, date = date, chunks = {},
      row = row_cache.get_summed_row(context.rows, keys.TOTALS_PREFIX .. date,
        format("writer:%d", writer_id), totals_expire_at_s, constants.TOTALS_WIDTH),
      -- A log can be replayed long after its permits were settled.
      expires_at_s = writer_id >= constants.MIN_OUTAGE_WRITER_ID and totals_expire_at_s
        or (day + 1) * 86400 + constants.PERMIT_TTL_S,
    }
    context.permit_writers[day], writers_by_id[writer_id] = writers_by_id, writer
  end
  context.last_permit_writer = writer
  return writer
end

-- Returns the key and the expiry time of the hash that has the permit's rows.
function permits.get_hash(context, permit)
  local writer, index = open_writer(context, permit), permit.sequence / HASH_BITS
  return format("%s%s:%d:%d", keys.PERMITS_PREFIX, writer.date, writer.id, index),
    writer.expires_at_s
end

local function get_row(context, permit, field, width)
  local key, expires_at_s = permits.get_hash(context, permit)
  return row_cache.get_row(context.rows, key, field, expires_at_s, width)
end

-- Returns the chunk that holds the permit's bit, the column of that bit, and its value.
local function find_bit(context, permit, bitmap)
  local sequence, chunks = permit.sequence, open_writer(context, permit).chunks
  local offset, bit_index = sequence % CHUNK_BITS, sequence % WORD_BITS
  local index = (sequence - offset) / CHUNK_BITS
  local chunk = bitmap == SETTLED and chunks[index]
  if not chunk then
    chunk = get_row(context, permit, format("%s%d", bitmap, index), FIRST_WORD + CHUNK_WORDS - 1)
    chunks[index] = bitmap == SETTLED and chunk or chunks[index]
  end
  return chunk, FIRST_WORD + (offset - bit_index) / WORD_BITS, BIT_VALUES[bit_index + 1]
end

-- The refunded bits follow the settled ones, so that a mirror never has only one of the two.
local function find_refunded_bit(context, permit)
  local chunk, column, bit = find_bit(context, permit, SETTLED)
  return row_cache.pad_row(chunk, column + CHUNK_WORDS), column + CHUNK_WORDS, bit
end

local function test_bit(chunk, column, bit)
  return chunk[column] % (2 * bit) >= bit
end

local function set_bit(chunk, column, bit)
  if not test_bit(chunk, column, bit) then
    row_cache.add_to_columns(chunk, 1, column, bit)
  end
end

local function advance_column(context, permit, column)
  local row = open_writer(context, permit).row
  if permit.sequence > row[column] then
    row_cache.set_columns(row, 1, column, permit.sequence)
    return true
  end
end

-- Returns the last sequence number that the store has of the permit's writer and day.
function permits.get_last_sequence(context, permit)
  return open_writer(context, permit).row[LAST_PERMIT]
end

-- Notes that the store has all permits up to this one. Returns true if it lacked this one.
function permits.commit_permit(context, permit)
  return advance_column(context, permit, LAST_PERMIT)
end

-- Like `commit_permit`, for a logged record without a permit.
function permits.commit_record(context, position)
  return advance_column(context, position, LAST_RECORD)
end

-- Returns whether the permit is settled, and whether it may have a note.
function permits.is_settled(context, permit)
  local chunk, column, bit = find_bit(context, permit, SETTLED)
  return test_bit(chunk, column, bit), chunk[HAS_NOTES] == 1
end

-- Like `is_settled`, for the encoded rows of the permit's hash, by field.
function permits.is_settled_in(encoded_rows, sequence)
  local chunk = encoded_rows[format("%s%d", SETTLED, sequence / CHUNK_BITS)]
  local column = FIRST_WORD + floor(sequence % CHUNK_BITS / WORD_BITS)
  return chunk and test_bit(row_cache.pad_row(cjson.decode(chunk), column), column,
    BIT_VALUES[sequence % WORD_BITS + 1])
end

function permits.is_refunded(context, permit)
  return test_bit(find_refunded_bit(context, permit))
end

function permits.is_logged(context, permit)
  return test_bit(find_bit(context, permit, LOGGED))
end

function permits.mark_logged(context, permit)
  set_bit(find_bit(context, permit, LOGGED))
end

function permits.mark_settled(context, permit, is_refunded)
  set_bit(find_bit(context, permit, SETTLED))
  if is_refunded then
    set_bit(find_refunded_bit(context, permit))
    if context.log_range and context.writer_id > 0 then
      permits.mark_logged(context, permit)
    end
  end
end

-- Marks the permit as settled and returns true, if the store has its grant, and it is open and has
-- no note.
function permits.settle_if_open(context, permit)
  local chunk, column, bit = find_bit(context, permit, SETTLED)
  if chunk[HAS_NOTES] == 0 and not test_bit(chunk, column, bit)
    and permit.sequence <= context.last_permit_writer.row[LAST_PERMIT] then
    row_cache.add_to_columns(chunk, 1, column, bit)
    return true
  end
end

local function get_note_row(context, permit)
  local field = format("%s%d", permits.NOTE_PREFIX, permit.sequence)
  return get_row(context, permit, field, permits.Note.TWIN_TIME)
end

-- Returns the permit's note, if it has one.
function permits.find_note(context, permit)
  if find_bit(context, permit, SETTLED)[HAS_NOTES] == 1 then
    local note = get_note_row(context, permit)
    return note[1] > 0 and note or nil
  end
end

-- Saves what the permit is charged. Returns the note, whose other columns are cleared.
function permits.save_note(context, permit, units, cost_micros)
  local chunk, note = find_bit(context, permit, SETTLED), get_note_row(context, permit)
  set_bit(chunk, HAS_NOTES, 1)
  row_cache.clear_row(note)
  row_cache.set_columns(note, 0, permits.Note.UNITS, units, permits.Note.COST, cost_micros)
  return note
end

function permits.get_repetition_row(context, permit)
  local field = format("%sr%d", permits.NOTE_PREFIX, permit.sequence)
  return get_row(context, permit, field, permits.Repetition.COST)
end

-- Adds `amount` to a count of the permit's repetitions, and returns their row.
function permits.add_repetition(context, permit, column, amount)
  local row = permits.get_repetition_row(context, permit)
  row_cache.set_columns(row, 1, column, math.max(row[column] + amount, 0))
  return row
end

return permits
