//go:build !linux

package store

import (
	"errors"
	"os"
)

func cloneRange(*os.File, int64, int64, *os.File, int64) error { return errors.ErrUnsupported }
