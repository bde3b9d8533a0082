apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata: {name: centre}
spec:
  stages:
    - {name: listen, output: transcript, accepts: [audio], python: {class: "stages:Listen"}}
    - {name: think, inputs: [listen], output: text, accepts: [text], python: {class: "stages:Think"}}
    - {name: speak, inputs: [think], output: audio, accepts: [text], python: {class: "stages:Speak"}}
    - {name: count, inputs: [listen], output: data, accepts: [text], python: {class: "stages:Count"}}
    - {name: rate, inputs: [think], output: data, accepts: [text], python: {class: "stages:Count"}}
    - {name: audit, inputs: [listen], output: none, accepts: [text, image], python: {class: "stages:Audit"}}
    - {name: embed, output: embedding, accepts: [text], python: {class: "stages:Embed"}}
