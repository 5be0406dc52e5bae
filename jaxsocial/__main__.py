from jaxsocial.cli import main

main()
