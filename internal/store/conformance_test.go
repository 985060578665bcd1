package store_test

import (
	"testing"

	"github.com/moeckpt/moeckpt/internal/store/storetest"
)

func TestLocal(t *testing.T) { storetest.Run(t, (*testing.T).TempDir) }

func TestLocalOnFUSE(t *testing.T) {
	storetest.Run(t, func(t *testing.T) string { return storetest.Mount(t, t.TempDir()) })
}

func TestMemory(t *testing.T) {
	storetest.Run(t, func(*testing.T) string {
		_, bucket := storetest.NewMemory()
		return bucket
	})
}
