-- Registers entry/decide.lua or entry/heartbeat.lua as a Redis function, with its input and output.
--
-- A script loads its modules and decodes its snapshots on every call, and a function only once.
-- The function keeps nothing that a decision depends on, so Redis may drop it at any time.
-- src/store/protocol/scripts.rs defines `FUNCTION_NAME` and `load_entry` before this file.
-- luacheck: read globals FUNCTION_NAME load_entry

-- Each namespace has its own modules, which take up to a megabyte.
local MAX_NAMESPACES = 16
local entries, entry_count = {}, 0

redis.register_function(FUNCTION_NAME, function(keys, arguments)
  local meta_key, input = keys[1], arguments[1]
  if input == "" then
    -- A new connection is testing whether it may call functions.
    return {}
  elseif not entries[meta_key] then
    if entry_count == MAX_NAMESPACES then
      entries, entry_count = {}, 0
    end
    entries[meta_key], entry_count = load_entry(keys), entry_count + 1
  end
  return entries[meta_key](input)
end)
