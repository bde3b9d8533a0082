# A stage of your own, from shout.py beside this file. It needs no model.
# In a cluster, first: kubectl create configmap shout --from-file=examples/shout.py
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: shout
spec:
  stages:
    - name: shout
      output: text
      accepts: [text]
      python: {class: "shout:Shout", options: {suffix: "!"}, configMapRef: {name: shout}}
