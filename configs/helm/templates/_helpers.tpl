{{/* Takes (list $ COMPONENT). */}}
{{- define "plimsoll.labels" -}}
app.kubernetes.io/name: plimsoll
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "plimsoll.secret" -}}
{{ .Values.existingSecret | default (printf "%s-keys" .Release.Name) }}
{{- end }}

{{- define "plimsoll.pod" -}}
terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.drainSeconds 10 }}
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{- define "plimsoll.container" -}}
lifecycle:
  preStop:
    sleep: { seconds: {{ int .Values.preStopSeconds }} }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
livenessProbe:
  httpGet: { path: /health, port: http }
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{- define "plimsoll.toml" -}}
listen = "[::]:8080"
policy = {{ quote .Values.proxy.policy }}
{{- if .Values.proxy.apiKeysSecret }}
api_keys = { file = "api-keys" }
{{- end }}
{{ .Values.proxy.extraConfig }}
{{- range $name, $settings := .Values.proxy.keys }}

[[key]]
name = {{ quote $name }}
secret = { file = {{ printf "keys/%s" $name | quote }} }
{{- range $setting, $value := $settings }}
{{ $setting }} = {{ toJson $value }}
{{- end }}
{{- end }}

[timeouts]
drain = "{{ int .Values.drainSeconds }}s"
{{- range $name, $time := .Values.proxy.timeouts }}
{{ $name }} = {{ quote $time }}
{{- end }}

[admin]
listen = "[::]:9090"
token = { file = "admin-token" }
{{- if .Values.replica.enabled }}

[[upstream]]
url = "http://{{ .Release.Name }}-replica:8000"
discovery = "kubernetes"
api_key = { file = "replica-key" }
{{- else if not .Values.proxy.services }}
{{- fail "set replica.enabled, or list a Service in proxy.services" }}
{{- end }}
{{- range .Values.proxy.services }}

[[upstream]]
url = {{ quote . }}
discovery = "kubernetes"
{{- end }}
{{ end }}
