-- Argo CD's health check for an OmniPipeline. docs/kubernetes.md says where it goes.
local status = obj.status or {}
if status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "waiting for the operator" }
end
local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  conditions[condition.type] = condition
end
if conditions.Degraded.status == "True" then
  return { status = "Degraded", message = conditions.Degraded.message }
elseif conditions.Progressing.status == "True" then
  return { status = "Progressing", message = conditions.Progressing.message }
elseif conditions.Ready.status == "True" then
  return { status = "Healthy", message = conditions.Ready.message }
elseif conditions.Ready.reason == "ScaledToZero" then
  return { status = "Suspended", message = conditions.Ready.message }
end
return { status = "Progressing", message = conditions.Ready.message }
