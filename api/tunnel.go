package api

const (
	// TunnelProtocol is the subprotocol of a WebSocket that carries a TCP
	// connection. Its binary messages are the connection's bytes.
	TunnelProtocol = "torpor.tunnel.v1"
	// TunnelEOF is the text message that ends one direction.
	TunnelEOF = "eof"
)
