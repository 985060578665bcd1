//go:build !linux

package run

import "os"

func writeBack(*os.File, int64, int64, bool) error { return nil }

func preferHugePages([]byte) {}
