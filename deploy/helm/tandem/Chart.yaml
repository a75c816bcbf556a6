apiVersion: v2
name: tandem
description: A language-model server. The same request gives the same tokens.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
