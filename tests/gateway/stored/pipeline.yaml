apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata: {name: studio}
spec:
  gateway: {replicas: 2}
  stages:
    - {name: speak, accepts: [text], output: audio, python: {class: "stages:Speak"}}
    - {name: film, accepts: [text, image], output: video, python: {class: "stages:Film"}}
    - {name: edit, accepts: [text, image], output: image, python: {class: "stages:Invert"}}
