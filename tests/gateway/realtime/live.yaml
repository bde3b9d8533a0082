apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata: {name: talk}
spec:
  stages:
    - {name: listen, output: transcript, accepts: [audio], python: {class: "stages:ListenLive"}}
    - {name: think, inputs: [listen], output: text, accepts: [text, image], python: {class: "stages:Think"}}
    - {name: speak, inputs: [think], output: audio, accepts: [text], maxConcurrency: 2, python: {class: "stages:Speak"}}
