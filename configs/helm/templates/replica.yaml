{{- if .Values.replica.enabled }}
{{- $labels := include "plimsoll.labels" (list . "replica") }}
{{- $gpu := ternary (dict "limits" (dict "nvidia.com/gpu" 1)) dict .Values.replica.gpu }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-replica
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not .Values.replica.autoscaling.enabled }}
  replicas: {{ int .Values.replica.count }}
  {{- end }}
  progressDeadlineSeconds: 3600
  # An old pod may go first, since the cluster may have no spare GPU for a new one. Only one
  # goes at a time, so that the others can take its streams.
  strategy:
    rollingUpdate: { maxUnavailable: 1, maxSurge: 1 }
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "plimsoll.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      nodeSelector: {{ toJson .Values.replica.nodeSelector }}
      tolerations: {{ toJson .Values.replica.tolerations }}
      containers:
        - name: replica
          image: {{ quote .Values.replica.image }}
          args:
            - replica
            - {{ printf "--model=%s" .Values.replica.model | quote }}
            - "--listen=[::]:8000"
            - --device={{ ternary "cuda:0" "cpu" .Values.replica.gpu }}
            - --drain-timeout={{ int .Values.drainSeconds }}s
            {{- range .Values.replica.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: PLIMSOLL_API_KEY
              valueFrom:
                secretKeyRef: { name: {{ include "plimsoll.secret" . }}, key: replica-key }
            {{- range .Values.replica.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
          # Half an hour to download and load the model.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          {{- include "plimsoll.container" . | nindent 10 }}
          resources: {{ mergeOverwrite $gpu .Values.replica.resources | toJson }}
          volumeMounts:
            - { name: models, mountPath: /models }
      volumes:
        {{- /* Helm merges a user's volume into the default, and a volume has only one kind. */}}
        - {{ omit .Values.replica.cache "emptyDir" | default .Values.replica.cache | merge (dict "name" "models") | toJson }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-replica
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-replica
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
