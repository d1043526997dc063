-- Charges a grant that a replica made without Redis, to the windows and the day of its time.
--
-- Input:  provider_index, scope_index, and the fields of a permit (replication/late_grants.lua)
--         If it has a `repetition_position` in its log, the replica has only repeated the permit.
-- Output: applied or duplicate
local accounts = require("rules/accounts")
local late_grants = require("replication/late_grants")
local permits = require("rules/permits")

return function(context, permit)
  local provider = context.providers[permit.provider_index]
  local account = accounts.open_caller(context, provider, permit)
  local is_charged
  permit.provider = account.label or provider.name
  if permit.repetition_position then
    require("replication/repeated_permits").replay_repetition(context, account, permit)
  elseif permit.settlement_index then
    is_charged = require("migration/permits").replay_grant(context, account, permit)
  else
    -- A usage record that arrived first has charged the grant.
    is_charged = permits.commit_permit(context, permit)
      and not (permits.is_settled(context, permit) or permits.find_note(context, permit))
      and not late_grants.skip_unreceived(context, permit)
      and late_grants.charge_permit(context, account, permit)
  end
  return is_charged and "applied" or "duplicate"
end
