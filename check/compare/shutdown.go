// Go's Server.Shutdown, after DELAY seconds.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"
)

func answer(response http.ResponseWriter, request *http.Request) {
	switch request.URL.Path {
	case "/":
		fmt.Fprint(response, "ok")
	case "/slow":
		time.Sleep(6 * time.Second)
		fmt.Fprint(response, "ok")
	case "/events":
		response.Header().Set("Content-Type", "text/event-stream")
		for request.Context().Err() == nil {
			fmt.Fprint(response, "data: tick\n\n")
			response.(http.Flusher).Flush()
			time.Sleep(500 * time.Millisecond)
		}
	default:
		http.NotFound(response, request)
	}
}

func main() {
	delay, err := time.ParseDuration(os.Getenv("DELAY") + "s")
	if err != nil {
		log.Fatal(err)
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM)

	server := &http.Server{Addr: "127.0.0.1:" + os.Getenv("PORT"), Handler: http.HandlerFunc(answer)}
	go func() {
		if err := server.ListenAndServe(); !errors.Is(err, http.ErrServerClosed) {
			log.Fatal(err)
		}
	}()

	<-signals
	time.Sleep(delay)
	if err := server.Shutdown(context.Background()); err != nil {
		log.Fatal(err)
	}
}
