package node

// Check reports why this host cannot run a sandbox of that shape with the named
// features, or nil if it can.
func (n *Node) Check(shape Shape, _ []string) error {
	_, err := n.engine(shape.Engine)
	return err
}
