# Generated from protos/chat.proto by `make protos`. Do not edit.
