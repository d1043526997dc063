-- The `run_id` of this Redis process, or nil if an ACL forbids INFO. It changes with a restart or
-- a failover, after which Redis may lack writes that it had confirmed.
local server_identity = {}

-- Unlike the field `run_id`, this notices that an ACL has allowed INFO since the module was loaded.
function server_identity.get_run_id()
  if not server_identity.run_id then
    local info = redis.pcall("INFO", "server")
    server_identity.run_id = type(info) == "string" and string.match(info, "\nrun_id:(%x+)") or nil
  end
  return server_identity.run_id
end

server_identity.get_run_id()
return server_identity
