apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata: {name: toy}
spec:
  servedModelNames: [toy, acme/toy]
  gateway: {replicas: 2}
  stages:
    - {name: listen, output: transcript, accepts: [audio], python: {class: "stages:Listen"}}
    - name: think
      inputs: [listen]
      output: text
      accepts: [text, image]
      params: {temperature: 0.5, top_p: 0.9}
      python: {class: "stages:Think"}
    - {name: speak, inputs: [think], output: audio, accepts: [text], python: {class: "stages:Speak"}}
    - {name: draw, output: image, accepts: [text], python: {class: "stages:Draw"}}
