//go:build !linux

package run

func preferHugePages([]byte) {}
