"""The node's half: reduces what ranks did to steps, calls and totals."""
