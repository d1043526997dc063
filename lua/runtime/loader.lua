-- Defines `require`, which Redis lacks, at the start of every script.
--
-- src/store/protocol/scripts.rs appends `run_module`, which holds each file in its own branch, so
-- a script pays only for the modules that it loads. In a Redis function a module outlives the
-- batch that loaded it, so the state of a batch belongs in its context, never in a module.
local loaded, run_module = {}, nil -- luacheck: ignore run_module

local function require(name) -- luacheck: ignore require
  local module = loaded[name]
  if not module then
    module = run_module(name)
    loaded[name] = module
  end
  return module
end
