# Only the API is published. For another controller, carry over the settings below, or use `gateway.route`.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: omni
  annotations:
    # A recording may have 64 MiB. The gateway counts a body against its own budget as it arrives.
    nginx.ingress.kubernetes.io/proxy-body-size: 65m
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    # Tokens and speech leave as they are made.
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    # Longer than a request may take, and than a realtime session's hour.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3900"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3900"
spec:
  ingressClassName: nginx
  tls:
    - {hosts: [omni.example.com], secretName: omni-tls}
  rules:
    - host: omni.example.com
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: omni-gateway, port: {name: http}}
