//go:build !amd64 || purego

package cpu

var useAVX2 = false

func (s *sums) addVector(group, panel, *lookahead) int { return 0 }
